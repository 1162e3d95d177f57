#include "base/error.h"

namespace thaw {
namespace {

const char* shortage_of(int error) {
  switch (error) {
    case EMFILE: return "this process is out of descriptors (end some sandboxes, or raise ulimit -n): ";
    case ENFILE: return "the host is out of descriptors (end some sandboxes, or raise fs.file-max): ";
    case ENOMEM: return "the host is short of memory (end some sandboxes): ";
    default: return "";
  }
}

}  // namespace

void throw_system_error(int error, const std::string& operation) {
  throw std::system_error{error, std::generic_category(), shortage_of(error) + operation};
}

}  // namespace thaw

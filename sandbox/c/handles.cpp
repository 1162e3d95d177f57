#include "sandbox/c/handles.h"

#include <array>
#include <cstdlib>
#include <utility>

thaw::Sandbox& thaw_sandbox::get() {
  auto* lease = std::get_if<thaw::Lease>(&held_);
  return lease != nullptr ? **lease : std::get<thaw::Sandbox>(held_);
}

thaw_sandbox::Tools thaw_sandbox::tools() const {
  const std::lock_guard lock{mutex_};
  return tools_;
}

void thaw_sandbox::add_tool(const std::string& name, thaw::Tool tool) {
  const std::lock_guard lock{mutex_};
  tools_[name] = std::move(tool);
}

namespace thaw::c {
namespace {

// Of a fixed size, so that running out of memory can be reported too.
thread_local std::array<char, 1024> last_error{};
thread_local int last_number = 0;
thread_local ErrorKind last_kind = ErrorKind::kHost;

static_assert(THAW_ERROR_HOST == int(ErrorKind::kHost) && THAW_ERROR_REQUEST == int(ErrorKind::kRequest) &&
              THAW_ERROR_GUEST == int(ErrorKind::kGuest) && THAW_ERROR_NOT_FOUND == int(ErrorKind::kNotFound) &&
              THAW_ERROR_CAPACITY == int(ErrorKind::kCapacity));

}  // namespace

void set_error(const std::exception& error) noexcept {
  const auto* failed_call = dynamic_cast<const std::system_error*>(&error);
  const bool is_request = dynamic_cast<const RequestError*>(&error) != nullptr;
  const int number = failed_call != nullptr ? failed_call->code().value() : is_request ? EINVAL : EIO;
  try {
    set_error(with_field_names(error.what()).c_str(), number, kind_of(error));
  } catch (const std::bad_alloc&) {
    set_error(error.what(), number, kind_of(error));
  }
}

void set_error(const char* text, int number, ErrorKind kind) noexcept {
  last_number = number;
  last_kind = kind;
  last_error.at(std::string_view{text}.copy(last_error.data(), last_error.size() - 1)) = '\0';
}

char* give(std::string_view bytes) {
  auto* copy = static_cast<char*>(std::malloc(bytes.size() + 1));
  if (copy == nullptr) throw std::bad_alloc{};
  copy[bytes.copy(copy, bytes.size())] = '\0';
  return copy;
}

JsonRequest parse(const char* json, JsonRequest base) {
  if (json != nullptr) read_request(json, Author::kEmbedder, base);
  base.request.command.list_artifacts = true;
  return base;
}

JsonRequest parse_options(const char* json, JsonRequest base) {
  if (json != nullptr) read_request(json, Author::kEmbedder, base);
  auto& request = base.request;
  const auto& command = request.command;
  if (command.code || !command.argv.empty() || command.context || !command.out.empty() || !request.input.empty() ||
      !base.record.empty() || base.cache) {
    throw RequestError{
        "code, command, context, stdin, out, record and cache belong in a request, not in a sandbox's options"};
  }
  request.sandbox.defaults = std::exchange(request.command, {});
  return base;
}

}  // namespace thaw::c

const char* thaw_error() { return thaw::c::last_error.data(); }

int thaw_error_kind() { return static_cast<int>(thaw::c::last_kind); }
int thaw_errno() { return thaw::c::last_number; }

void thaw_free(void* data) { std::free(data); }

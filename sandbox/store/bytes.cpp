#include "sandbox/store/bytes.h"

#include <fcntl.h>

#include <array>
#include <filesystem>

#include "base/error.h"
#include "base/io.h"
#include "base/random_name.h"
#include "sandbox/store/stored_files.h"

namespace thaw {
namespace {

namespace fs = std::filesystem;

// A file beside its target, which is removed unless it takes the target's place.
class Draft {
 public:
  Draft(const std::string& target, mode_t mode) : target_{target} {
    // A rename would replace a link or a device, where a plain write goes through it.
    if (const auto status = fs::status(target_); fs::exists(status)) {
      if (!fs::is_regular_file(status)) throw BadInput{"cannot write ", quote(target), ": it is not a regular file"};
      target_ = fs::canonical(target_);
    }
    path_ = target_.parent_path() / (".thaw-" + random_name());
    file_ = open_file(path_, O_WRONLY | O_CREAT | O_EXCL, mode);
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { ::unlink(path_.c_str()); }

  void commit(std::string_view contents, Outlasts outlasts) {
    write_all(file_.get(), contents);
    if (outlasts == Outlasts::kPowerCut) flush_file(file_.get(), path_);
    check(::close(file_.release()), "close");
    fs::rename(path_, target_);
    if (outlasts == Outlasts::kPowerCut) flush_folder(target_.parent_path() / ".");
  }

 private:
  fs::path target_, path_;
  UniqueFd file_;
};

void naming_errors(const std::string& path, const auto& work) {
  try {
    work();
  } catch (const std::system_error& error) {
    throw BadInput{"cannot write ", quote(path), ": ", error.code().message()};
  }
}

}  // namespace

Digest::Digest(const Variables& secrets) : masker_{secrets} { SHA256Init(&context_); }

void Digest::update(std::string_view bytes) {
  SHA256Update(&context_, reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size());
}

void Digest::add(std::string_view bytes) { update(masker_.push(std::string{bytes})); }

void Digest::add_field(std::string_view bytes) {
  auto masked = masker_.push(std::string{bytes});
  masked += masker_.finish();
  update(concat(masked.size(), ':'));
  update(masked);
}

std::string Digest::finish() {
  update(masker_.finish());
  std::array<char, SHA256_DIGEST_STRING_LENGTH> digits{};
  return concat("sha256:", SHA256End(&context_, digits.data()));
}

std::string digest_of(std::string_view bytes, const Variables& secrets) {
  Digest digest{secrets};
  digest.add(bytes);
  return digest.finish();
}

void replace_file(const std::string& path, std::string_view contents, mode_t mode, Outlasts outlasts) {
  naming_errors(path, [&] { Draft{path, mode}.commit(contents, outlasts); });
}

void check_replaceable(const std::string& path) {
  naming_errors(path, [&] { const Draft probe{path, 0600}; });
}

}  // namespace thaw

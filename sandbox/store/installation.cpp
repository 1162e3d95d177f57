#include "sandbox/store/installation.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/stat.h>

#include <array>
#include <climits>
#include <filesystem>

#include "base/environment.h"
#include "base/error.h"
#include "base/io.h"
#include "sandbox/store/image_settings.h"
#include "sandbox/store/image_store.h"
#include "sandbox/store/sums.h"

namespace thaw {
namespace {

constexpr std::string_view kRemedy =
    "; run thaw-setup (in a checkout, scripts/setup), or point THAW_PREFIX at an installation";
constexpr std::size_t kSha256Digits = 64;

// The installation that this code was loaded from as a shared library, if it was.
std::string library_prefix() {
  Dl_info symbol{};
  void* object = nullptr;
  if (::dladdr1(kRemedy.data(), &symbol, &object, RTLD_DL_LINKMAP) == 0) return "";
  std::error_code error;  // The program itself has no name here.
  const auto folder = std::filesystem::canonical(static_cast<link_map*>(object)->l_name, error).parent_path();
  return !error && std::filesystem::exists(folder / "../bin/thaw-vmm", error) ? folder.parent_path() : "";
}

std::string default_prefix() {
  if (auto given = variable("THAW_PREFIX"); !given.empty()) return given;
  if (auto own = library_prefix(); !own.empty()) return own;
  std::array<char, PATH_MAX> buffer;  // NOLINT(*-member-init): filled by the call.
  const auto size = check(::readlink("/proc/self/exe", buffer.data(), buffer.size()), "finding this program");
  std::string_view path{buffer.data(), static_cast<std::size_t>(size)};
  for (int level = 0; level < 2; ++level) path = path.substr(0, path.rfind('/'));
  return std::string{path};
}

std::string default_home() {
  if (auto given = variable("THAW_HOME"); !given.empty()) return given;
  if (const auto data = variable("XDG_DATA_HOME"); !data.empty()) return data + "/thaw";
  if (const auto home = variable("HOME"); !home.empty()) return home + "/.local/share/thaw";
  throw HostError{"there is no place for thaw's state, as HOME is not set; set THAW_HOME"};
}

std::string asset_digest(const std::string& path, const UniqueFd& file) {
  const UniqueFd stated{::open((path + ".sha256").c_str(), O_RDONLY | O_CLOEXEC)};
  if (!stated && is_shortage(errno)) throw_errno("cannot open the digest of ", quote(path));
  if (stated && stat_of(stated.get()).st_mtime >= stat_of(file.get()).st_mtime) {
    std::array<char, kSha256Digits> digits{};
    if (read_some(stated.get(), digits) == digits.size()) return "sha256:" + std::string{digits.data(), digits.size()};
  }
  return digest_of_contents(file.get());
}

std::string absolute(std::string path) {
  return path.empty() || path.starts_with('/') ? std::move(path) : std::filesystem::absolute(path).string();
}

// Many systems give each user a group of their own, under the same number, and a umask that lets it write.
bool others_can_write(const struct stat& status) {
  const bool has_own_group = status.st_gid == ::getegid() && status.st_gid == status.st_uid;
  return (status.st_mode & (has_own_group ? S_IWOTH : S_IWOTH | S_IWGRP)) != 0;
}

}  // namespace

void require_private(const std::string& home, const std::string& folder) {
  constexpr std::string_view kOwnHome = "set THAW_HOME to a folder of your own";
  for (const auto& path : {home, concat(home, '/', folder)}) {
    struct stat status{};
    if (::stat(path.c_str(), &status) < 0 || !S_ISDIR(status.st_mode)) return;
    if (status.st_uid != ::geteuid()) {
      throw HostError{"thaw's state is not private: ", quote(path), " belongs to user ", status.st_uid, "; ", kOwnHome};
    }
    if (others_can_write(status)) {
      throw HostError{"thaw's state is not private: others can write to ", quote(path), "; chmod go-w it, or ",
                      kOwnHome};
    }
  }
}

Installation::Installation(const Locations& locations)
    : prefix_{absolute(locations.prefix.empty() ? default_prefix() : locations.prefix)},
      home_{absolute(locations.home.empty() ? default_home() : locations.home)} {}

std::string Installation::program(std::string_view name, std::string_view what) const {
  auto path = concat(prefix_, "/bin/", name);
  if (::access(path.c_str(), X_OK) < 0) {
    throw HostError{"cannot run ", what, ", ", quote(path), ": ", describe_errno(errno), kRemedy};
  }
  return path;
}

Asset Installation::shared(const std::string& name, std::string_view what) const {
  Asset asset{.path = concat(prefix_, "/share/thaw/", name), .file = {}};
  asset.file.reset(::open(asset.path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!asset.file && is_shortage(errno)) throw_errno("cannot open ", what);
  if (!asset.file) throw HostError{"cannot open ", what, ", ", quote(asset.path), ": ", describe_errno(errno), kRemedy};
  asset.digest = asset_digest(asset.path, asset.file);
  return asset;
}

Asset Installation::image(const std::string& name) const {
  const auto installed = [this] { return shared("default.erofs", "the default image"); };
  if (name == images::kDefaultName) return installed();
  if (name.starts_with("sha256:")) {
    if (auto asset = installed(); images::stands_for(name, asset.digest)) return asset;
  }
  return images::ImageStore{*this}.open(name);
}

std::string Installation::make_state_folder(const std::string& name) const {
  require_private(home_, name);
  auto path = concat(home_, '/', name);
  const auto is_usable = [&] { return ::access((path + "/.").c_str(), W_OK | X_OK) == 0; };
  if (is_usable()) return path;
  for (auto end = path.find('/', 1);; end = path.find('/', end + 1)) {
    const auto folder = path.substr(0, end);
    if (::mkdir(folder.c_str(), 0700) < 0 && errno != EEXIST) {
      throw HostError{"cannot make ", quote(folder), ": ", describe_errno(errno),
                      "; set THAW_HOME to a writable folder"};
    }
    if (end == std::string::npos) break;
  }
  if (!is_usable()) {
    throw HostError{"cannot write to ", quote(path), ": ", describe_errno(errno),
                    "; set THAW_HOME to a writable folder"};
  }
  return path;
}

}  // namespace thaw

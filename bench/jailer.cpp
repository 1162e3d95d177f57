#include "bench/jailer.h"

#include <sched.h>
#include <sys/mount.h>

#include <filesystem>

#include "base/io.h"

namespace thaw::bench {

namespace fs = std::filesystem;

void prepare_for_jailer(const std::string& jailer) {
  version_of("--jailer", jailer);
  if (::unshare(CLONE_NEWNS) < 0 || ::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) < 0) {
    throw RequestError{"--jailer: cannot make a mount namespace: ", describe_errno(errno), "; run as root"};
  }
}

// The jailer makes device nodes, which /dev/shm may not allow.
JailerCell::JailerCell(const std::string& firecracker, const std::vector<std::string>& paths)
    : firecracker_{fs::canonical(firecracker)} {
  check(::mount("cell", base_.path().c_str(), "tmpfs", 0, nullptr), "mounting the jailer's folder");
  const auto root = base_.path() / fs::path{firecracker_}.filename() / "bench/root";
  for (const auto& path : paths) {
    const auto inside = fs::path{root.string() + path};
    fs::create_directories(fs::is_directory(path) ? inside : inside.parent_path());
    if (!fs::is_directory(path)) write_file(inside, "");
    check(::mount(path.c_str(), inside.c_str(), nullptr, MS_BIND, nullptr), "mounting ", quote(path));
  }
}

JailerCell::~JailerCell() { ::umount2(base_.path().c_str(), MNT_DETACH); }

// It stays root, which costs the same and spares handing over the files.
std::vector<Argument> JailerCell::command_line(const std::vector<Argument>& for_firecracker) const {
  std::vector<Argument> words{{"--id"},  {"bench"}, {"--exec-file"},       {firecracker_}, {"--uid"}, {"0"},
                              {"--gid"}, {"0"},     {"--chroot-base-dir"}, {base_.path()}, {"--"}};
  words.insert(words.end(), for_firecracker.begin(), for_firecracker.end());
  return words;
}

}  // namespace thaw::bench

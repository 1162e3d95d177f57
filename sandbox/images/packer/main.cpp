#include <fcntl.h>

#include <csignal>
#include <cstdio>
#include <filesystem>

#include "base/codec.h"
#include "base/io.h"
#include "base/units.h"
#include "sandbox/images/job.h"
#include "sandbox/images/packer/erofs.h"
#include "sandbox/images/packer/fittings.h"
#include "sandbox/images/packer/folder.h"
#include "sandbox/images/packer/oci.h"
#include "sandbox/images/packer/skopeo.h"
#include "sandbox/images/packer/tar.h"
#include "sandbox/images/settings.h"
#include "sandbox/runs/bytes.h"

namespace thaw::images {
namespace {

constexpr std::size_t kMaxJob = 64 * kMiB;

struct Contents {
  std::unique_ptr<Tree> tree;
  ImageSettings settings;
};

Contents from_container(const Job& job, const Container& container, const std::string& tag, Progress& progress) {
  auto tree = std::make_unique<Tree>(job.work_folder, job.size_limit);
  Allowance allowance{job.size_limit};
  auto settings = add_image(*tree, container, tag, allowance, progress);
  return {std::move(tree), std::move(settings)};
}

// Without a source on this host, it is skopeo's to fetch.
// An archive is read whole before it is known what it holds, so that a pipe will do.
Contents read_source(const Job& job, int source, Progress& progress) {
  if (source < 0) return from_container(job, container_in(download(job, progress).get()), "", progress);
  struct stat status{};
  check(::fstat(source, &status), "fstat");
  const bool is_folder = S_ISDIR(status.st_mode);
  auto files = std::make_unique<Tree>(job.work_folder, job.size_limit);
  if (!is_folder) {
    progress.begin("reading the archive", static_cast<std::uint64_t>(status.st_size));
    Allowance allowance{job.size_limit};
    add_tar(*files, watched(stream_of(source), [&](std::string_view part) { progress.advance(part.size()); }),
            TarKind::kPlain, allowance);
  }
  const auto container = is_folder ? container_in(source) : container_in(*files);
  if (job.has_layers || holds_images(container)) {
    return from_container(job, container, job.reference, progress);
  }
  if (is_folder) {
    progress.begin("reading the folder");
    add_folder(*files, source, progress);
  }
  return {std::move(files), {}};
}

// Returns the digest.
std::string make_image(const Job& job, int source, int image, Progress& progress) {
  const auto [tree, settings] = read_source(job, source, progress);
  if (tree->root().children.empty()) throw BadInput{"it holds no files"};
  check_architecture(*tree);
  add_fittings(*tree);
  const auto trailer = trailer_for(settings);
  const Erofs file_system{*tree};
  progress.begin("writing the image", file_system.size());
  Digest digest;
  const Sink sink = [&](std::string_view bytes) {
    write_all(image, bytes);
    digest.add(bytes);
    progress.advance(bytes.size());
  };
  file_system.write(sink);
  sink(trailer);
  return digest.finish();
}

int serve(const std::vector<int>& fds) {
  const auto job = decode<Job>(read_to_end(fds[0], kMaxJob));
  Progress progress{fds[2]};
  try {
    progress.report(kDigest, make_image(job, fds.size() > 3 ? fds[3] : -1, fds[1], progress));
    return 0;
  } catch (const std::exception& error) {
    // The failure may be that our caller has gone, and nobody else is left to do this.
    std::error_code ignored;
    std::filesystem::remove_all(job.work_folder, ignored);
    progress.report(kFailure, error.what());
    return 1;
  }
}

}  // namespace
}  // namespace thaw::images

int main(int argc, char** argv) {
  // Each becomes an error of the write.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);  // An embedder may ignore it, and skopeo's exit code would be lost.
  try {
    std::vector<int> fds;
    for (int i = 1; i < argc; ++i) {
      const auto number = thaw::parse_number(argv[i]);
      if (number && ::fcntl(static_cast<int>(*number), F_SETFD, FD_CLOEXEC) == 0)
        fds.push_back(static_cast<int>(*number));
    }
    if (fds.size() >= 3) return thaw::images::serve(fds);
    std::fputs("thaw-packer: thaw image import starts this program, and it cannot be run by hand\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "thaw-packer: %s\n", error.what());
  }
  return 125;
}

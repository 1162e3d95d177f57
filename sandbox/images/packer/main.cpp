#include <fcntl.h>

#include <csignal>
#include <cstdio>
#include <filesystem>

#include "base/codec.h"
#include "base/io.h"
#include "base/sha256.h"
#include "base/units.h"
#include "sandbox/images/pack_request.h"
#include "sandbox/images/packer/erofs.h"
#include "sandbox/images/packer/layers.h"
#include "sandbox/images/packer/oci.h"
#include "sandbox/images/packer/root_defaults.h"
#include "sandbox/images/packer/skopeo.h"
#include "sandbox/store/image_settings.h"

namespace thaw::images {
namespace {

constexpr std::size_t kMaxRequestBytes = 64 * kMiB;

struct Contents {
  std::unique_ptr<Tree> tree;
  ImageSettings settings;
};

Contents from_container(const PackRequest& request, const Container& container, const std::string& tag,
                        Progress& progress) {
  auto tree = std::make_unique<Tree>(request.scratch_folder, request.size_limit);
  ByteBudget budget{request.size_limit};
  auto settings = add_image(*tree, container, tag, budget, progress);
  return {std::move(tree), std::move(settings)};
}

// Without a source on this host, it is skopeo's to fetch.
// An archive is read whole before it is known what it holds, so that a pipe will do.
Contents read_source(const PackRequest& request, int source, Progress& progress) {
  if (source < 0) return from_container(request, container_in(download(request, progress).get()), "", progress);
  const auto status = stat_of(source);
  const bool is_folder = S_ISDIR(status.st_mode);
  auto files = std::make_unique<Tree>(request.scratch_folder, request.size_limit);
  if (!is_folder) {
    progress.begin("reading the archive", static_cast<std::uint64_t>(status.st_size));
    ByteBudget budget{request.size_limit};
    add_tar(*files, watched(stream_of(source), [&](std::string_view part) { progress.advance(part.size()); }),
            TarKind::kPlain, budget);
  }
  const auto container = is_folder ? container_in(source) : container_in(*files);
  if (request.has_layers || holds_images(container)) {
    return from_container(request, container, request.reference, progress);
  }
  if (is_folder) {
    progress.begin("reading the folder");
    add_folder(*files, source, request, progress);
  }
  return {std::move(files), {}};
}

Contents read_steps(const PackRequest& request, std::span<const int> sources) {
  auto tree = std::make_unique<Tree>(request.scratch_folder, request.size_limit);
  if (file_size(sources.front()) != 0) add_erofs(*tree, sources.front());
  for (const int step : sources.subspan(1)) add_step(*tree, step);
  return {std::move(tree), request.settings};
}

// Returns the digest, if the request wants one.
std::string write_image(const PackRequest& request, const Tree& tree, std::string_view trailer, int image,
                        Progress& progress) {
  const bool wants_digest = request.kind == PackRequest::Kind::kImport || request.kind == PackRequest::Kind::kBuild;
  const Erofs file_system{tree};
  progress.begin("writing the image", file_system.size());
  Sha256 hash;
  std::uint64_t size = 0;
  const Sink sink = [&](std::string_view bytes) {
    append_sparse(image, bytes, size);
    size += bytes.size();
    if (wants_digest) hash.add(bytes);
    progress.advance(bytes.size());
  };
  file_system.write(sink);
  sink(trailer);
  return wants_digest ? hash.digest() : "";
}

std::string make_mount(const PackRequest& request, int folder, int image, Progress& progress) {
  Tree tree{request.scratch_folder, request.size_limit};
  progress.begin("reading the folder");
  add_folder(tree, folder, request, progress);
  tree.give_all_to(kGuestUser);
  return write_image(request, tree, {}, image, progress);
}

std::string make_image(const PackRequest& request, std::span<const int> sources, int image, Progress& progress) {
  if (request.kind == PackRequest::Kind::kMount) return make_mount(request, sources.front(), image, progress);
  const bool is_import = request.kind == PackRequest::Kind::kImport;
  auto [tree, settings] =
      is_import ? read_source(request, sources.empty() ? -1 : sources.front(), progress) : read_steps(request, sources);
  if (is_import && tree->root().children.empty()) throw RequestError{"it holds no files"};
  check_architecture(*tree);
  add_root_defaults(*tree);
  settings.warm_up = request.settings.warm_up;
  return write_image(request, *tree, trailer_for(settings), image, progress);
}

int serve(const std::vector<int>& fds) {
  const auto request = decode<PackRequest>(read_to_end(fds[0], kMaxRequestBytes));
  Progress progress{fds[2]};
  try {
    rpc::send(fds[2], Packed{make_image(request, std::span{fds}.subspan(3), fds[1], progress)});
    return 0;
  } catch (const std::exception& error) {
    // The failure may be that our caller has gone, and nobody else is left to do this.
    std::error_code ignored;
    std::filesystem::remove_all(request.work_folder, ignored);
    progress.fail(error);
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
    std::fputs("thaw-packer: thaw starts this program, and it cannot be run by hand\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "thaw-packer: %s\n", error.what());
  }
  return 125;
}

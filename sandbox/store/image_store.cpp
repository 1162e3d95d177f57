#include "sandbox/store/image_store.h"

#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <ranges>

#include "base/error.h"
#include "base/io.h"
#include "sandbox/store/image_settings.h"
#include "sandbox/store/snapshot_store.h"
#include "sandbox/store/stored_files.h"

namespace thaw::images {
namespace {

constexpr std::string_view kAlgorithm = "sha256:";
constexpr std::size_t kMaxName = 100, kDigits = 64, kFewestDigits = 12;

bool is_name(std::string_view name) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-:";
  return !name.empty() && name.size() <= kMaxName && name.find_first_not_of(kLetters) == std::string_view::npos &&
         name.find_first_of(".-:") != 0 && !name.starts_with(kAlgorithm);
}

bool is_digits(std::string_view text) { return text.size() == kDigits && is_hex(text); }

std::string checked_name(std::string name) {
  if (name == kDefaultName) throw BadInput{"'default' is the installed image's name; choose another"};
  if (!is_name(name)) {
    throw BadInput{quote(name), " cannot name an image; use up to ", kMaxName,
                   " letters, digits, '_', '.', ':' and '-'"};
  }
  return name;
}

bool is_named(const std::string& digest, const std::map<std::string, std::string>& names) {
  return std::ranges::count(std::views::values(names), digest) != 0;
}

}  // namespace

bool stands_for(std::string_view text, std::string_view digest) {
  return text.size() >= kAlgorithm.size() + kFewestDigits && digest.starts_with(text);
}

ImageStore::ImageStore(Installation installation) : installation_{std::move(installation)} {
  require_private(installation_.home(), "images");
}

ImageStore::Draft::Draft(const ImageStore& store, std::string name)
    : Draft{store, checked_name(std::move(name)), store.take_turn()} {}

// The turn keeps the collector away until the folder has its lock.
ImageStore::Draft::Draft(const ImageStore& store, std::string name, UniqueFd /*turn*/)
    : store_{store},
      name_{std::move(name)},
      folder_{store.installation_.make_state_folder("images/drafts") + '/'},
      in_use_{lock_file(folder() + "/lock", Lock::kExclusive)},
      image_{begin_file(folder() + "/image")} {}

// An image that is there already is replaced all the same, so importing it again mends one that was damaged.
Image ImageStore::Draft::commit(const std::string& digest) const {
  const auto digits = digest.substr(std::min(kAlgorithm.size(), digest.size()));
  if (!is_digits(digits)) throw std::runtime_error{concat("the packer gave ", quote(digest), " for a digest")};
  const auto link = folder() + "/link";
  finish_file(image_.get(), folder() + "/image");
  check(::symlink(("../sha256/" + digits).c_str(), link.c_str()), "cannot write ", quote(link));
  const auto turn = store_.take_turn();
  const auto place = [&](const std::string& from, const char* part, const std::string& name) {
    const auto target = store_.installation_.make_state_folder(concat("images/", part));
    check(::rename(from.c_str(), concat(target, '/', name).c_str()), "cannot store the image in ", quote(target));
    flush_folder(target);
    flush_folder(store_.path(""));
  };
  place(folder() + "/image", "sha256", digits);
  place(link, "names", name_);
  return {.name = name_, .digest = digest, .size_bytes = file_size(image()), .settings = settings_of(name_, image())};
}

std::string ImageStore::path(std::string_view part, std::string_view name) const {
  return concat(installation_.home(), "/images/", part, '/', name);
}

std::string ImageStore::path_of_digest(std::string_view digest) const {
  return path("sha256", digest.substr(kAlgorithm.size()));
}

UniqueFd ImageStore::take_turn() const {
  return lock_file(installation_.make_state_folder("images") + ".lock", Lock::kExclusive);
}

// Nothing, if there is no such name.
std::string ImageStore::target_of(const std::string& name) const {
  const auto digits = is_name(name) ? name_linked_to(path("names", name)) : "";
  return is_digits(digits) ? concat(kAlgorithm, digits) : "";
}

std::map<std::string, std::string> ImageStore::names() const {
  std::map<std::string, std::string> found;
  for (const auto& name : list_folder(path("names"))) {
    if (auto digest = target_of(name); !digest.empty()) found.emplace(name, std::move(digest));
  }
  return found;
}

std::vector<std::string> ImageStore::digests() const {
  std::vector<std::string> found;
  for (const auto& digits : list_folder(path("sha256"))) {
    if (is_digits(digits)) found.push_back(concat(kAlgorithm, digits));
  }
  return found;
}

std::string ImageStore::digest_of(const std::string& name) const {
  if (auto digest = target_of(name); !digest.empty()) return digest;
  auto matches = digests();
  std::erase_if(matches, [&](const std::string& digest) { return !stands_for(name, digest); });
  if (matches.empty()) throw BadInput{"there is no image ", quote(name), "; see thaw image ls"};
  if (matches.size() > 1) throw BadInput{quote(name), " is the start of several images' digests; give more of it"};
  return matches.front();
}

Asset ImageStore::open(const std::string& name) const {
  Asset asset{.digest = digest_of(name)};
  asset.path = path_of_digest(asset.digest);
  asset.file.reset(::open(asset.path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!asset.file) throw BadInput{"cannot open the image ", quote(name), ": ", describe_errno(errno)};
  try {
    if (!read_settings(asset.file.get())) throw BadInput{"it is truncated; import it again"};
  } catch (const BadInput& error) {
    throw BadInput{"cannot open the image ", quote(name), ": ", error.what()};
  }
  return asset;
}

void ImageStore::remove(const std::string& name) const {
  const auto turn = take_turn();
  const auto digest = digest_of(name);
  for (const auto& [other, target] : names()) {
    if (other == name || stands_for(name, target)) remove_tree(path("names", other));
  }
  if (!is_named(digest, names())) remove_tree(path_of_digest(digest));
}

std::uint64_t ImageStore::collect_garbage() const {
  const auto turn = take_turn();
  const auto named = names();
  std::uint64_t freed = 0;
  for (const auto& digest : digests()) freed += is_named(digest, named) ? 0 : remove_tree(path_of_digest(digest));
  for (const auto& draft : list_folder(path("drafts"))) {
    const auto folder = path("drafts", draft);
    try {
      if (const auto lock = lock_file(folder + "/lock", Lock::kIfFree)) freed += remove_tree(folder);
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::no_such_file_or_directory) throw;  // Or its import has ended meanwhile.
    }
  }
  return freed;
}

}  // namespace thaw::images

#include <algorithm>

#include "base/error.h"
#include "base/io.h"
#include "base/json.h"
#include "sandbox/images/import.h"
#include "sandbox/store/image_settings.h"
#include "sandbox/store/image_store.h"
#include "thaw/image.h"

namespace thaw {
namespace {

// `reference` is what opens it.
Image describe(const Installation& installation, Image image, const std::string& reference) {
  try {
    const auto asset = installation.image(reference);
    image.digest = asset.digest;
    image.size_bytes = file_size(asset.file.get());
    image.settings = images::read_settings(asset.file.get()).value_or(ImageSettings{});
  } catch (const std::runtime_error& error) {
    image.problem = error.what();
  }
  return image;
}

}  // namespace

std::string Image::json() const {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json{} : Json(text); };
  Json object{{"name", or_null(name)}, {"digest", or_null(digest)}};
  if (problem.empty()) {
    object.update({{"size_bytes", size_bytes},
                   {"env", settings.env},
                   {"user", or_null(settings.user)},
                   {"workdir", or_null(settings.workdir)},
                   {"warm_up", or_null(settings.warm_up.command)},
                   {"ready", or_null(settings.warm_up.ready)}});
  } else {
    object["problem"] = problem;
  }
  return dump(object);
}

Image Images::import(const std::string& source, const std::string& name, const ImportOptions& options) const {
  const Installation installation{locations_};
  const images::ImageStore store{installation};
  const images::ImageStore::Draft draft{store, name};
  const auto digest = images::pack(installation, source, options, draft.folder(), draft.image());
  return draft.commit(digest);
}

std::vector<Image> Images::list() const {
  const Installation installation{locations_};
  const images::ImageStore store{installation};
  const std::string default_name{images::kDefaultName};
  std::vector found{describe(installation, {.name = default_name}, default_name)};
  for (const auto& [name, digest] : store.names()) {
    found.push_back(describe(installation, {.name = name, .digest = digest}, name));
  }
  for (const auto& digest : store.digests()) {
    if (std::ranges::count(found, digest, &Image::digest) != 0) continue;
    found.push_back(describe(installation, {.digest = digest}, digest));
  }
  return found;
}

void Images::remove(const std::string& name) const {
  if (name == images::kDefaultName) throw BadInput{"the default image is part of the installation, and stays"};
  images::ImageStore{Installation{locations_}}.remove(name);
}

}  // namespace thaw

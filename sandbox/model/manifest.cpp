#include "sandbox/model/manifest.h"

#include "base/codec.h"
#include "base/sealed_file.h"

namespace thaw {
namespace {

constexpr FileFormat kManifestFormat{.magic = "thawsbox", .name = "sandbox manifest", .version = 2};

}  // namespace

void give_up_ports(Manifest& manifest) {
  if (auto& network = manifest.options.network) {
    for (auto& port : network->publish) port = {.guest_port = port.guest_port};
  }
}

UniqueFd write_manifest(UniqueFd file, const Manifest& manifest) {
  write_sealed(file.get(), kManifestFormat, encode(manifest));
  return file;
}

Manifest read_manifest(int file) {
  auto contents = read_sealed(file, kManifestFormat);
  if (sealed_version(file) == 1) contents += encode(false, std::vector<Mount>{}, std::optional<Network>{});
  return decode<Manifest>(contents);
}

}  // namespace thaw

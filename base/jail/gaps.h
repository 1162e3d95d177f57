#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <string_view>

#include "base/text.h"

namespace thaw::jail {

// The layers that a host can forbid, by their names in a result's record.
constexpr std::string_view kNamespaces = "namespaces", kEmptyRoot = "empty_root", kUnprivileged = "unprivileged",
                           kSeccomp = "seccomp", kCgroup = "cgroup";
inline constexpr std::array kLayers{kNamespaces, kEmptyRoot, kUnprivileged, kSeccomp, kCgroup};

// From each layer that is missing to the reason, with its remedy.
using Gaps = std::map<std::string, std::string>;

// For `--require-jail`. There has to be a gap.
inline std::string describe_refusal(const Gaps& gaps) {
  const auto layer = *std::ranges::find_if(kLayers, [&](auto name) { return gaps.contains(std::string{name}); });
  return concat("`require_jail`: the jail lacks its layer `", layer, "`: ", gaps.at(std::string{layer}));
}

}  // namespace thaw::jail

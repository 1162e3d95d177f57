#pragma once

#include <array>
#include <map>
#include <string>

#include "base/text.h"
#include "sandbox/model/masker.h"
#include "thaw/sandbox.h"

namespace thaw {

// Of what a record does not hold: the whole streams, and the artifacts' contents. By the names of a replay's fields.
using Digests = std::map<std::string, std::string>;

inline std::string artifact_field(const Artifact& artifact) { return concat("artifacts, '", artifact.path, '\''); }

class OutputDigests {
 public:
  explicit OutputDigests(Variables secrets) : secrets_{std::move(secrets)} {}

  void add(const Output& output) { streams_.at(static_cast<std::size_t>(output.stream)).add(output.data); }

  // An artifact that cannot be read has none, and nor have those past the size of the disk, which only holes can be.
  Digests finish(Sandbox& sandbox, const Command& command, const Outcome& outcome) {
    Digests digests{{"stdout", streams_[0].finish()}, {"stderr", streams_[1].finish()}};
    auto owner = sandbox.with({.user = command.user, .workdir = command.workdir});
    auto room = sandbox.options().disk_bytes;
    for (const auto& artifact : outcome.artifacts) {
      Digest contents{secrets_};
      try {
        owner.download("./" + artifact.path, [&](std::string_view data) {
          contents.add(data);
          return (room -= std::min<std::uint64_t>(room, data.size())) != 0;
        });
      } catch (const std::runtime_error&) {
        continue;
      }
      if (room == 0) break;
      digests[printable(artifact_field(artifact))] = contents.finish();
    }
    return digests;
  }

 private:
  Variables secrets_;
  std::array<Digest, 2> streams_{Digest{secrets_}, Digest{secrets_}};
};

}  // namespace thaw

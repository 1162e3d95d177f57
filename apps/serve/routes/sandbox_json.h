#pragma once

#include "apps/serve/routes/call.h"

// Sandboxes as E2B's API spells them.
namespace thaw::serve {

Json access_json(const Services& services, const Description& sandbox);  // With its tokens.
Json listed_json(const Description& sandbox, SandboxEntry::State state);
Json detail_json(const Services& services, const Description& sandbox, SandboxEntry::State state);

// Takes the rules from `network`, and leaves its other fields.
NetworkRestriction read_restriction(Fields& network, std::optional<bool> allows_internet);

}  // namespace thaw::serve

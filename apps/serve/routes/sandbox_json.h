#pragma once

#include "apps/serve/routes/call.h"

// Sandboxes as E2B's API spells them.
namespace thaw::serve {

Json access_json(const Services& services, const Description& sandbox);  // With its tokens.
Json listed_json(const Description& sandbox, Hosted::State state);
Json detail_json(const Services& services, const Description& sandbox, Hosted::State state);

// Takes the rules from `network`, and leaves its other fields.
Narrowing read_narrowing(Fields& network, std::optional<bool> allows_internet);

}  // namespace thaw::serve

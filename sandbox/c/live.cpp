#include "sandbox/c/handles.h"

struct thaw_live {  // NOLINT(readability-identifier-naming): C's name.
  thaw::Locations locations;
};

using namespace thaw;
using namespace thaw::c;

namespace {

const Locations& locations_of(thaw_live* live) { return required(live, "the handle")->locations; }
LiveSandboxes open(thaw_live* live) { return LiveSandboxes{locations_of(live)}; }

char* give_array(const auto& items, const auto& to_json) { return give(concat('[', joined(items, ",", to_json), ']')); }

}  // namespace

thaw_live* thaw_live_open(const char* options) {
  return guarded([&] { return new thaw_live{parse_options(options).request.sandbox.locations}; });
}

void thaw_live_free(thaw_live* live) { delete live; }

char* thaw_live_create(thaw_live* live, const char* options) {
  return guarded([&] {
    const auto parsed = parse_options(options, {.request = {.sandbox = {.locations = locations_of(live)}}});
    return give(create_live(parsed.request, parsed.expiry));
  });
}

thaw_sandbox* thaw_live_attach(thaw_live* live, const char* id) {
  return guarded([&] { return new thaw_sandbox{open(live).attach(required(id, "the id"))}; });
}

int thaw_live_pause(thaw_live* live, const char* id) {
  return guarded([&] { open(live).pause(required(id, "the id")); });
}

int thaw_live_resume(thaw_live* live, const char* id) {
  return guarded([&] { open(live).resume(required(id, "the id")); });
}

char* thaw_live_fork(thaw_live* live, const char* id, unsigned count) {
  return guarded([&] {
    return give_array(open(live).fork(required(id, "the id"), count),
                      [](auto& copy) { return concat('"', copy, '"'); });
  });
}

int thaw_live_save(thaw_live* live, const char* id, const char* name) {
  return guarded([&] { open(live).save(required(id, "the id"), required(name, "the name")); });
}

char* thaw_live_list(thaw_live* live) {
  return guarded([&] { return give_array(open(live).list(), [](const Listing& listing) { return listing.json(); }); });
}

int thaw_live_remove(thaw_live* live, const char* name) {
  return guarded([&] { open(live).remove(required(name, "the name")); });
}

#include <csignal>
#include <cstdio>

#include "base/io.h"
#include "sandbox/live/keeper.h"

// `thaw-keeper FD`: libthaw starts it, and sends a Start over that descriptor.
namespace thaw::keeper {
namespace {

constexpr int kFailed = 125;

void keep(UniqueFd starter) {
  std::optional<Keeper> keeper;
  try {
    auto datagram = receive_datagram(starter.get());
    if (!datagram) return;
    auto start = decode<Start>(datagram->data);
    start.options.progress = [socket = starter.get()](std::string_view step) {
      reply(socket, {Reply::Type::kProgress, std::string{step}});
    };
    auto listener = listen_abstract(socket_name(start.options.locations.home, start.id));
    if (listener) keeper.emplace(start, std::move(datagram->fds), std::move(listener));
    reply(starter.get(), {keeper ? Reply::Type::kYes : Reply::Type::kNo});
  } catch (const std::exception& error) {
    reply(starter.get(), {Reply::Type::kFailed, error.what()});
  }
  starter.reset();
  if (keeper) keeper->run();
}

}  // namespace
}  // namespace thaw::keeper

int main(int argc, char** argv) {
  using namespace thaw;
  if (argc != 2 || std::string_view{argv[1]} != "3") {
    std::fputs("thaw-keeper: this holds a live sandbox, and cannot be run by hand; see thaw create --help\n", stderr);
    return keeper::kFailed;
  }
  // The child is nobody's to wait for.
  if (const auto child = ::fork(); child != 0) return child < 0 ? keeper::kFailed : 0;
  try {
    check(::chdir("/"), "chdir");
    std::signal(SIGXFSZ, SIG_IGN);
    raise_descriptor_limit();  // Each attached client takes one.
    grow_descriptor_table(255);
    keeper::keep(UniqueFd{3});
  } catch (const std::exception&) {
    return keeper::kFailed;
  }
  return 0;
}

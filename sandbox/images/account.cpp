#include "sandbox/images/account.h"

#include <ranges>

#include "base/units.h"

namespace thaw::images {
namespace {

constexpr std::uint32_t kProcesses = 4096;

using Entry = std::vector<std::string>;

// By its name or its number. It has every field of /etc/passwd, or none.
Entry find_entry(InitClient& init, const char* table, std::string_view wanted) {
  for (const auto& line : split_at(init.files({.user = "root"}).read_whole(table, 16 * kMiB), "\n")) {
    Entry entry;
    for (const auto field : std::views::split(line, ':')) entry.emplace_back(field.begin(), field.end());
    entry.resize(7);
    if (entry[0] == wanted || entry[2] == wanted) return entry;
  }
  return {};
}

std::uint32_t id_of(std::string_view digits, std::string_view what, std::string_view name) {
  const auto id = parse_number(digits).value_or(UINT64_MAX);
  if (id >= 1U << 31) throw BadInput{"the image has no ", what, ' ', quote(name)};
  return static_cast<std::uint32_t>(id);
}

}  // namespace

Account::Account(InitClient& init, std::string_view spelled) {
  const auto colon = spelled.find(':');
  name = spelled.empty() ? "0" : spelled.substr(0, colon);
  if (const auto user = find_entry(init, "/etc/passwd", name); user.empty()) {
    ids.uid = id_of(name, "user", name);
  } else {
    ids = {id_of(user[2], "user", name), id_of(user[3], "group for", name)};
    name = user[0];
    home = user[5];
  }
  if (colon == std::string_view::npos) return;
  const auto group_name = spelled.substr(colon + 1);
  const auto group = find_entry(init, "/etc/group", group_name);
  ids.gid = id_of(group.empty() ? group_name : group[2], "group", group_name);
}

Command command_of_image(InitClient& init, const ImageSettings& settings, std::vector<std::string> argv) {
  const Account account{init, settings.user};
  auto env = settings.env;
  env.insert({{"HOME", account.home}, {"USER", account.name}});
  return {.argv = std::move(argv),
          .env = std::move(env),
          .user = concat(account.ids.uid, ':', account.ids.gid),
          .workdir = settings.workdir.empty() ? "/" : settings.workdir,
          .processes = kProcesses};
}

}  // namespace thaw::images

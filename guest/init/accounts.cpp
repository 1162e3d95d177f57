#include "guest/init/accounts.h"

#include <fcntl.h>
#include <grp.h>
#include <sys/fsuid.h>
#include <sys/stat.h>

#include <map>

#include "base/io.h"
#include "base/timeline.h"
#include "guest/protocol/accounts.h"

namespace thaw::init {
namespace {

// One that cannot be read gives nobody a group.
std::vector<AccountEntry> read_table(const char* path) {
  try {
    return parse_accounts(read_to_end(open_file(path, O_RDONLY | O_NONBLOCK).get(), kMaxAccountTable));
  } catch (const std::runtime_error&) {
    return {};
  }
}

std::vector<gid_t> read_groups(exec::User user) {
  const auto accounts = read_table("/etc/passwd");
  const auto account = std::ranges::find_if(accounts, [user](const AccountEntry& entry) {
    return parse_number(entry[kIdField]) == user.uid && parse_number(entry[kGroupField]) == user.gid;
  });
  std::vector<gid_t> groups;
  if (account == accounts.end()) return groups;
  for (const auto& group : read_table("/etc/group")) {
    const auto id = parse_number(group[kIdField]);
    const bool is_member = std::ranges::count(split_at(group[kMembersField], ", "), (*account)[kNameField]) != 0;
    if (id && is_member) groups.push_back(static_cast<gid_t>(*id));
  }
  return groups;
}

}  // namespace

// Every command and every step of a walk asks, so the tables are read again only when the groups have changed.
std::vector<gid_t> groups_of(exec::User user) {
  static std::tuple<ino_t, off_t, std::int64_t> known_version;
  static std::map<std::pair<uid_t, gid_t>, std::vector<gid_t>> known;
  struct stat status{};
  ::stat("/etc/group", &status);
  const std::tuple version{status.st_ino, status.st_size, to_nanoseconds(status.st_ctim)};
  if (std::exchange(known_version, version) != version) known.clear();
  const auto [entry, is_new] = known.try_emplace({user.uid, user.gid});
  if (is_new) entry->second = read_groups(user);
  return entry->second;
}

ActingAs::ActingAs(exec::User user) {
  const auto groups = user.uid == 0 ? std::vector<gid_t>{} : groups_of(user);
  ::setgroups(groups.size(), groups.data());
  ::setfsgid(user.gid);
  ::setfsuid(user.uid);
}

ActingAs::~ActingAs() {
  ::setfsuid(0);
  ::setfsgid(0);
  ::setgroups(0, nullptr);
}

}  // namespace thaw::init

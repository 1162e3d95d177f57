#include <algorithm>
#include <array>

#include "apps/serve/description.h"
#include "apps/serve/routes/call.h"
#include "apps/serve/routes/connect.h"

// E2B's service `filesystem.Filesystem`.
namespace thaw::serve {

// A watch whose client asks for the changes from time to time.
struct Watcher {
  static constexpr std::size_t kMaxWaiting = 10'000, kMaxWaitingBytes = 4 << 20;

  explicit Watcher(Watch started) : watch{std::move(started)} {}

  void gather() {
    try {
      while (auto event = watch.next()) {
        const std::lock_guard lock{mutex};
        bytes = (events.empty() ? 0 : bytes) + event->path.size();
        if (events.size() == kMaxWaiting || bytes > kMaxWaitingBytes)
          throw RequestError{"too many changes were waiting"};
        events.push_back(std::move(*event));
      }
    } catch (const std::exception& error) {
      watch.stop();
      const std::lock_guard lock{mutex};
      failure = error.what();
    }
  }

  Watch watch;
  std::mutex mutex;
  std::vector<FileEvent> events;
  std::size_t bytes = 0;
  std::string failure;
};

namespace {

using connect::read_unary;

std::string permissions_of(const FileInfo& file) {
  using enum FileInfo::Kind;
  std::string text = file.kind == kFolder ? "drwxrwxrwx" : file.kind == kLink ? "Lrwxrwxrwx" : "-rwxrwxrwx";
  for (unsigned bit = 0; bit < 9; ++bit) {
    if ((file.mode >> bit & 1) == 0) text[9 - bit] = '-';
  }
  return text;
}

// A link has the type of what it leads to.
Json entry_of(const FileInfo& file) {
  const auto owner = [](std::uint32_t id) { return id == 0 ? "root" : id == 1000 ? "user" : concat(id); };
  Json entry{{"name", name_in(file.path)},
             {"type", file.leads_to_folder ? "FILE_TYPE_DIRECTORY" : "FILE_TYPE_FILE"},
             {"path", file.path},
             {"size", concat(std::min<std::uint64_t>(file.size, INT64_MAX))},
             {"mode", file.mode & 0777},
             {"permissions", permissions_of(file)},
             {"owner", owner(file.uid)},
             {"group", owner(file.gid)},
             {"modifiedTime", format_moment(std::chrono::floor<Moment::duration>(file.modified))}};
  if (file.kind == FileInfo::Kind::kLink) entry.update({{"symlinkTarget", file.target}, {"isSymlink", true}});
  return entry;
}

Json event_of(const FileEvent& event) {
  constexpr std::array kKinds{"CREATE", "WRITE", "REMOVE", "RENAME", "CHMOD"};
  return {{"name", event.path}, {"type", concat("EVENT_TYPE_", kKinds.at(static_cast<std::size_t>(event.kind)))}};
}

// An empty string is left out of a message.
std::string path_in(Fields& request, const GuestUser& user, const char* name = "path") {
  return user.path(request.text(name).value_or(""));
}

void reply_with_entry(const Call& call, const GuestUser& user, const std::string& path) {
  call.reply(200, {{"entry", entry_of(user.guest().file_info(path))}});
}

void stat_file(Call& call) {
  auto request = read_unary(call);
  const GuestUser user{call};
  try {
    reply_with_entry(call, user, path_in(request, user));
  } catch (const FileError& error) {
    if (error.code().value() == ENOTDIR) throw http::Error{404, error.what()};
    throw;
  }
}

void list(Call& call) {
  auto request = read_unary(call);
  const GuestUser user{call};
  const auto path = path_in(request, user);
  const auto depth = std::max(static_cast<unsigned>(request.number("depth", UINT32_MAX).value_or(1)), 1U);
  const auto files = user.guest().list(path, depth);
  auto entries = Json::array();
  for (const auto& file : files) entries.push_back(entry_of(file));
  call.reply(200, {{"entries", std::move(entries)}});
}

void make_folder(Call& call) {
  auto request = read_unary(call);
  const GuestUser user{call};
  const auto path = path_in(request, user);
  if (user.guest().is_folder(path + '/')) throw http::Error{409, "the folder ", quote(path), " is there already"};
  try {
    user.guest().make_folder(path);
  } catch (const FileError& error) {  // The clients would take "already exists" for a folder.
    if (error.code().value() == EEXIST) throw http::Error{400, error.what()};
    throw;
  }
  reply_with_entry(call, user, path);
}

void move(Call& call) {
  auto request = read_unary(call);
  const GuestUser user{call};
  const auto from = user.path(request.required_text("source")), to = user.path(request.required_text("destination"));
  user.guest().file_info(from);
  const auto folder = to.substr(0, to.rfind('/') + 1);
  if (!user.guest().is_folder(folder)) user.guest().make_folder(user.path(folder));
  user.guest().rename(from, to);
  reply_with_entry(call, user, to);
}

// What is not there counts as removed. The path has to be given, or a slip would empty the home.
void remove(Call& call) {
  auto request = read_unary(call);
  const GuestUser user{call};
  const auto path = request.text("path").value_or("");
  if (path.empty()) throw http::Error{400, "path is missing"};
  try {
    user.guest().remove(user.path(path));
  } catch (const FileError& error) {
    if (error.code().value() != ENOENT) throw;
  }
  call.reply(200, Json::object());
}

Watch begin_watch(const Call& call, Fields request) {
  const GuestUser user{call};
  const auto path = path_in(request, user);
  const bool recursive = request.flag("recursive").value_or(false);
  request.finish();
  return user.guest().watch(path, recursive);
}

void watch(Call& call) {
  auto& exchange = call.exchange;
  const auto slot = call.instance->take_stream();
  auto changes = begin_watch(call, connect::Reader{exchange}.only());
  const auto timeout = connect::timeout_of(call.head()).value_or(kForever);
  const auto deadline = Clock::now() + timeout;
  connect::send(exchange, {{"start", Json::object()}});
  const auto interval = std::min<Clock::duration>(timeout, connect::keepalive_of(call.head()));
  const DisconnectWatcher watcher{exchange, interval, [&](bool is_over) {
                                    if (is_over || Clock::now() >= deadline) return changes.stop();
                                    connect::send(exchange, {{"keepalive", Json::object()}});
                                  }};
  while (const auto event = changes.next()) connect::send(exchange, {{"filesystem", event_of(*event)}});
  throw connect::deadline_exceeded();
}

void create_watcher(Call& call) {
  if (call.instance->watchers.all().size() >= RunningSandbox::kMaxStreams)
    throw http::Error{429, "the sandbox has ", RunningSandbox::kMaxStreams, " watchers; remove some"};
  const auto watcher = std::make_shared<Watcher>(begin_watch(call, read_unary(call)));
  call.in_background([watcher] { watcher->gather(); });
  const auto id = new_id();
  call.instance->watchers.add(id, watcher);
  call.reply(200, {{"watcherId", id}});
}

http::Error no_watcher() { return {404, "there is no such watcher; none outlasts a pause"}; }

void take_events(Call& call) {
  const auto watcher = call.instance->watchers.find(read_unary(call).required_text("watcherId"));
  if (!watcher) throw no_watcher();
  std::unique_lock lock{watcher->mutex};
  if (watcher->events.empty() && !watcher->failure.empty())
    throw http::Error{412, "the watch has ended: ", watcher->failure};
  const auto waiting = std::exchange(watcher->events, {});
  lock.unlock();
  auto events = Json::array();
  for (const auto& event : waiting) events.push_back(event_of(event));
  call.reply(200, {{"events", std::move(events)}});
}

void remove_watcher(Call& call) {
  const auto watcher = call.instance->watchers.remove(read_unary(call).required_text("watcherId"));
  if (!watcher) throw no_watcher();
  watcher->watch.stop();
  call.reply(200, Json::object());
}

using enum Route::Style;
constexpr auto kFilesystemRoutes = std::to_array<Route>({
    {"POST", "/filesystem.Filesystem/Stat", stat_file, kUnary},
    {"POST", "/filesystem.Filesystem/ListDir", list, kUnary},
    {"POST", "/filesystem.Filesystem/MakeDir", make_folder, kUnary},
    {"POST", "/filesystem.Filesystem/Move", move, kUnary},
    {"POST", "/filesystem.Filesystem/Remove", remove, kUnary},
    {"POST", "/filesystem.Filesystem/WatchDir", watch, kStream},
    {"POST", "/filesystem.Filesystem/CreateWatcher", create_watcher, kUnary},
    {"POST", "/filesystem.Filesystem/GetWatcherEvents", take_events, kUnary},
    {"POST", "/filesystem.Filesystem/RemoveWatcher", remove_watcher, kUnary},
});

}  // namespace

Routes filesystem_routes() { return kFilesystemRoutes; }

}  // namespace thaw::serve

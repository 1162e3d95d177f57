#include "sandbox/exec/artifacts.h"

#include <algorithm>
#include <array>
#include <climits>
#include <filesystem>
#include <ranges>
#include <set>

#include "base/io.h"
#include "base/units.h"

namespace thaw {
namespace {

using Mime = std::pair<std::string_view, std::string_view>;

constexpr auto kMimeTypes = std::to_array<Mime>({
    {".png", "image/png"},
    {".jpg", "image/jpeg"},
    {".jpeg", "image/jpeg"},
    {".gif", "image/gif"},
    {".webp", "image/webp"},
    {".svg", "image/svg+xml"},
    {".txt", "text/plain"},
    {".log", "text/plain"},
    {".md", "text/markdown"},
    {".csv", "text/csv"},
    {".tsv", "text/tab-separated-values"},
    {".html", "text/html"},
    {".htm", "text/html"},
    {".css", "text/css"},
    {".js", "text/javascript"},
    {".py", "text/x-python"},
    {".sh", "application/x-sh"},
    {".json", "application/json"},
    {".jsonl", "application/jsonl"},
    {".xml", "application/xml"},
    {".yaml", "application/yaml"},
    {".yml", "application/yaml"},
    {".pdf", "application/pdf"},
    {".zip", "application/zip"},
    {".gz", "application/gzip"},
    {".tar", "application/x-tar"},
    {".parquet", "application/vnd.apache.parquet"},
    {".xlsx", "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"},
    {".docx", "application/vnd.openxmlformats-officedocument.wordprocessingml.document"},
    {".wav", "audio/wav"},
    {".mp3", "audio/mpeg"},
    {".mp4", "video/mp4"},
});

// For all of one command's artifacts together, since a guest could make each of them take its time.
constexpr std::chrono::minutes kTimeAllowed{10};
constexpr std::size_t kMaxPathBytes = 256 * kMiB, kMaxNamed = 100;

using Kind = exec::Entry::Kind;

// The host's git would run what it finds there.
bool is_of_git(const std::string& path) {
  return lower_case(concat('/', path, '/')).find("/.git/") != std::string::npos;
}

// Its target on the host, or none if it could lead out. Steps up have to come first, since a name may be a link too.
std::optional<std::string> inner_target(const exec::Entry& link, const std::string& workdir) {
  namespace fs = std::filesystem;
  const auto folder = fs::path{link.path}.parent_path();
  auto target = fs::path{link.target}.lexically_normal();
  if (target.is_absolute()) target = target.lexically_relative((workdir / folder).lexically_normal());
  const auto steps_up = std::ranges::count(target, "..");
  const bool is_inside = !target.empty() && steps_up <= std::distance(folder.begin(), folder.end());
  return is_inside && link.target.find('\0') == std::string::npos ? std::optional{target.string()} : std::nullopt;
}

class Collection {
 public:
  Collection(const GuestFiles& guest, const ArtifactRules& rules, Outcome& outcome)
      : guest_{guest}, rules_{rules}, outcome_{outcome} {}

  void run(std::int64_t since_ns) {
    outcome_.artifacts_truncated = !list(since_ns);
    if (outcome_.artifacts_truncated) fail("not all of the outputs could be listed; pack many files in an archive");
    std::ranges::sort(entries_, {}, &exec::Entry::path);
    for (const auto& entry : entries_) {
      if (entry.kind == Kind::kFolder && rules_.out) attempt([&] { add_other(*rules_.out, entry); });
      if (entry.kind == Kind::kFile) attempt([&] { add_file(entry); });
    }
    if (!rules_.out) return;
    // Folders come again, for their times.
    for (const auto& entry : std::views::reverse(entries_)) {
      if (entry.kind != Kind::kFile) attempt([&] { add_other(*rules_.out, entry); });
    }
  }

 private:
  // Returns whether the list is whole.
  bool list(std::int64_t since_ns) {
    exec::Walk request{.path = ".", .changed_since_ns = since_ns};
    if (rules_.out) request.no_outputs.emplace();
    if (rules_.out &&
        std::filesystem::path{guest_.where().workdir + '/'}.lexically_normal() == guest_.where().account.home + '/') {
      request.no_outputs = {".cache", ".config", ".local", ".npm"};
    }
    const auto most = rules_.out ? ArtifactRules::kMaxOutputs : ArtifactRules::kMaxCount;
    std::size_t bytes = 0;
    const auto take = [&](exec::Entry entry) {
      const auto size = entry.path.size() + entry.target.size();
      const bool is_sound = stays_within(entry.path) && size <= 2 * PATH_MAX && (bytes += size) <= kMaxPathBytes;
      if (!is_sound || entries_.size() == most || Clock::now() >= deadline_) return false;
      if (!rules_.out || !is_of_git(entry.path)) entries_.push_back(std::move(entry));
      return true;
    };
    try {
      if (!guest_.walk(request, take)) return false;
      return !request.no_outputs || guest_.init_revision() >= 3 || list_the_rest(since_ns, *request.no_outputs, take);
    } catch (const FileError& error) {
      return error.code().value() == ENOENT;
    } catch (const GuestError&) {
      return false;
    }
  }

  // An earlier release's init lists only the artifacts. The other outputs are found in the whole tree, by their times.
  bool list_the_rest(std::int64_t since_ns, const std::vector<std::string>& no_outputs,
                     const GuestFiles::Sink<exec::Entry>& take) {
    std::set<std::string> known;
    for (const auto& entry : entries_) known.insert(entry.path);
    return guest_.walk({.path = "."}, [&](exec::Entry entry) {
      const bool is_left_out = std::ranges::count(no_outputs, entry.path.substr(0, entry.path.find('/'))) != 0;
      const bool is_new = entry.modified_ns >= since_ns && !entry.path.empty() && !known.contains(entry.path);
      return is_new && !is_left_out ? take(std::move(entry)) : Clock::now() < deadline_;
    });
  }

  // Whatever goes wrong costs only one file, and the command's result stands.
  void attempt(const auto& step) {
    try {
      step();
    } catch (const std::runtime_error& error) {
      fail(error.what());
    }
  }

  void fail(const std::string& why) {
    if (rules_.out && outcome_.out_error.empty()) outcome_.out_error = why;
  }

  void add_file(const exec::Entry& entry) {
    auto& artifact = outcome_.artifacts.emplace_back(entry.path, entry.size, std::string{mime_type(entry.path)});
    const auto each = rules_.out && !rules_.limits_outputs ? UINT64_MAX : rules_.each_bytes;
    artifact.skipped = entry.size > each;
    if (artifact.skipped || (!rules_.out && rules_.inline_bytes == 0)) return;
    const bool is_read = rules_.inline_bytes != 0 && entry.size <= std::min(rules_.each_bytes, inline_room_);
    auto limit = std::min(each, rules_.out ? out_room_ : inline_room_);
    if (is_read) limit = std::min({limit, rules_.each_bytes, inline_room_});
    artifact.skipped = true;
    if (entry.size > limit) return fail(cannot("copy", entry.path) + ": the outputs are larger than its disk");

    // The sizes in the listing are the guest's word, so the limit is applied again to what comes.
    std::uint64_t size = 0;
    std::string contents;
    const auto read = [&](int file) {
      return Clock::now() < deadline_ && guest_.read(
                                             "./" + entry.path,
                                             [&](std::string_view data) {
                                               size += data.size();
                                               if (size > limit) return false;
                                               out_room_ -= std::min<std::uint64_t>(out_room_, data.size());
                                               if (file >= 0) write_out(file, entry, data);
                                               if (is_read) contents += data;
                                               return Clock::now() < deadline_ && (file >= 0 || !*rules_.is_stopped);
                                             });
    };
    if (!(rules_.out ? rules_.out->add_file(entry, read) : read(-1))) {
      return fail(cannot("copy", entry.path) + ": it has grown too large, or the outputs have taken 10 minutes");
    }
    artifact.skipped = false;
    artifact.size = size;
    if (!is_read) return;
    artifact.data = std::move(contents);
    inline_room_ -= size;
  }

  void write_out(int file, const exec::Entry& entry, std::string_view data) const {
    try {
      write_all(file, data);
    } catch (const std::system_error& error) {
      const auto folder = rules_.out ? rules_.out->path() : "";
      throw_system_error(error.code().value(), "cannot write " + quote(concat(folder, '/', entry.path)));
    }
  }

  void add_other(const Destination& out, exec::Entry entry) {
    if (Clock::now() >= deadline_) return fail("the outputs have taken 10 minutes");
    if (entry.kind == Kind::kUnreadable) throw FileError{EACCES, cannot("read", entry.path)};
    if (entry.kind == Kind::kFolder) return out.add_folder(entry);
    if (const auto target = entry.kind == Kind::kLink ? inner_target(entry, guest_.where().workdir) : std::nullopt) {
      entry.target = *target;
      out.add_link(entry);
    } else if (outcome_.not_copied.size() < kMaxNamed) {
      outcome_.not_copied.push_back(entry.path);
    }
  }

  const GuestFiles& guest_;
  const ArtifactRules& rules_;
  Outcome& outcome_;
  const Clock::time_point deadline_ = Clock::now() + kTimeAllowed;
  std::uint64_t out_room_ = rules_.all_bytes, inline_room_ = rules_.inline_bytes;
  std::vector<exec::Entry> entries_;
};

}  // namespace

std::string_view mime_type(std::string_view path) {
  const auto extension = lower_case(path.substr(std::min(path.rfind('.'), path.size())));
  const auto* found = std::ranges::find(kMimeTypes, extension, &Mime::first);
  return found == kMimeTypes.end() ? "application/octet-stream" : found->second;
}

void collect_artifacts(const GuestFiles& guest, std::int64_t since_ns, const ArtifactRules& rules, Outcome& outcome) {
  Collection{guest, rules, outcome}.run(since_ns);
}

}  // namespace thaw

#include "sandbox/exec/artifacts.h"

#include <algorithm>
#include <array>
#include <climits>

#include "base/io.h"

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

// Copies it out, reads it into the outcome, or both. The sizes in the listing are the guest's word, so the limit is
// applied again to what comes.
void fetch(const GuestFiles& guest, const exec::Entry& entry, const ArtifactRules& rules, std::uint64_t limit,
           Clock::time_point deadline, Artifact& artifact) {
  const auto read = [&](int file) {
    return guest.read(entry.path, [&](std::string_view data) {
      artifact.size += data.size();
      if (artifact.size > limit) return false;
      if (file >= 0) write_all(file, data);
      if (artifact.data) *artifact.data += data;
      return Clock::now() < deadline && (file >= 0 || !*rules.is_stopped);
    });
  };
  artifact.size = 0;
  artifact.skipped = true;
  try {
    artifact.skipped = !(rules.out ? rules.out->add_file(entry, read) : read(-1));
  } catch (const FileError&) {   // NOLINT(bugprone-empty-catch): what is wrong with one file costs only that one.
  } catch (const GuestError&) {  // NOLINT(bugprone-empty-catch): the VM has ended, but the command's result stands.
  }
  if (artifact.skipped) artifact.data.reset();
}

// Also says whether the list is whole.
bool list(const GuestFiles& guest, std::int64_t since_ns, Clock::time_point deadline,
          std::vector<exec::Entry>& entries) {
  try {
    return guest.walk({.path = ".", .changed_since_ns = since_ns}, [&](exec::Entry entry) {
      const bool is_sound = stays_within(entry.path) && entry.path.size() + entry.target.size() <= 2 * PATH_MAX;
      if (!is_sound || entries.size() == ArtifactRules::kMaxCount || Clock::now() >= deadline) return false;
      entries.push_back(std::move(entry));
      return true;
    });
  } catch (const FileError& error) {
    return error.code().value() == ENOENT;
  } catch (const GuestError&) {  // The VM has ended, but the command's result stands.
    return false;
  }
}

}  // namespace

std::string_view mime_type(std::string_view path) {
  const auto extension = lower_case(path.substr(std::min(path.rfind('.'), path.size())));
  const auto* found = std::ranges::find(kMimeTypes, extension, &Mime::first);
  return found == kMimeTypes.end() ? "application/octet-stream" : found->second;
}

void collect_artifacts(const GuestFiles& guest, std::int64_t since_ns, const ArtifactRules& rules, Outcome& outcome) {
  std::vector<exec::Entry> entries;
  const auto deadline = Clock::now() + kTimeAllowed;
  outcome.artifacts_truncated = !list(guest, since_ns, deadline, entries);
  std::ranges::sort(entries, {}, &exec::Entry::path);
  auto out_room = rules.all_bytes, inline_room = rules.inline_bytes;
  for (const auto& entry : entries) {
    auto& artifact = outcome.artifacts.emplace_back(entry.path, entry.size, std::string{mime_type(entry.path)},
                                                    entry.size > rules.each_bytes);
    if (artifact.skipped || (!rules.out && rules.inline_bytes == 0)) continue;
    const bool is_read = rules.inline_bytes != 0 && entry.size <= inline_room;
    const auto room = !rules.out ? inline_room : is_read ? std::min(out_room, inline_room) : out_room;
    artifact.skipped = entry.size > room || Clock::now() >= deadline;
    if (artifact.skipped) continue;
    if (is_read) artifact.data.emplace();
    fetch(guest, entry, rules, std::min(rules.each_bytes, room), deadline, artifact);
    out_room -= std::min(out_room, artifact.size);
    if (is_read) inline_room -= std::min(inline_room, artifact.size);
    if (artifact.skipped) artifact.size = entry.size;
  }
}

}  // namespace thaw

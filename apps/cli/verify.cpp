#include "thaw/verify.h"

#include <algorithm>

#include "apps/cli/report.h"
#include "apps/cli/subcommands.h"
#include "base/text.h"

namespace thaw::cli {
namespace {

constexpr std::string_view kVerifyUsage = R"(usage: thaw verify [--json]

Compares the installed guest files, the images, the templates, and the paused and saved sandboxes with their checksums.
Exits with 1 if any is damaged. A damaged template is removed, and built anew on its next use; no sandbox is changed.
)";

int verify_all(const CommandLine& line) {
  const bool as_json = line.has("json");
  const auto all = verify({}, [&](const Inspection& found) { print_line(as_json ? found.json() : found.text()); });
  const auto count = [&](Inspection::Verdict verdict) {
    return std::ranges::count(all, verdict, &Inspection::verdict);
  };
  if (!as_json) {
    print_line(concat(count(Inspection::Verdict::kIntact), " intact, ", count(Inspection::Verdict::kUnchecked),
                      " unchecked, ", count(Inspection::Verdict::kDamaged), " damaged"));
  }
  return count(Inspection::Verdict::kDamaged) == 0 ? 0 : 1;
}

}  // namespace

constexpr Subcommand kVerify{.name = "verify",
                             .summary = "check templates and stored sandboxes for damage",
                             .usage = kVerifyUsage,
                             .options = [](AddOption& add) { add("json", "print a line of JSON for each"); },
                             .run = verify_all};

}  // namespace thaw::cli

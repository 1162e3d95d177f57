#include <unistd.h>

#include <algorithm>

#include "apps/cli/report.h"
#include "apps/cli/subcommands.h"
#include "base/error.h"
#include "base/io.h"
#include "thaw/doctor.h"
#include "thaw/verify.h"

namespace thaw::cli {
namespace {

constexpr std::string_view kDoctorUsage = R"(usage: thaw doctor

Says whether this host can run sandboxes, what protects it, and how to mend what is missing.
)";

std::string row(const Finding& finding) {
  constexpr std::size_t kDetailColumn = 18;
  auto text = concat(finding.verdict == Finding::Verdict::kGood      ? "ok    "
                     : finding.verdict == Finding::Verdict::kWarning ? "warn  "
                                                                     : "FAIL  ",
                     finding.subject);
  text.resize(std::max(text.size() + 1, kDetailColumn), ' ');
  return concat(text, finding.detail, '\n');
}

int doctor(const CommandLine& /*line*/) {
  const auto findings = examine_host();
  for (const auto& finding : findings) write_all(STDOUT_FILENO, row(finding));
  const auto blocking = std::ranges::find(findings, Finding::Verdict::kBlocking, &Finding::verdict);
  if (blocking != findings.end()) throw RequestError{blocking->detail};
  write_all(STDOUT_FILENO, "This host can run sandboxes.\n");
  return 0;
}

}  // namespace

constexpr Subcommand kDoctor{
    .name = "doctor", .summary = "check whether this host can run sandboxes", .usage = kDoctorUsage, .run = doctor};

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

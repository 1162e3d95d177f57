#include "thaw/doctor.h"

#include <unistd.h>

#include <algorithm>

#include "apps/cli/subcommands.h"
#include "base/error.h"
#include "base/io.h"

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
  if (blocking != findings.end()) throw BadInput{blocking->detail};
  write_all(STDOUT_FILENO, "This host can run sandboxes.\n");
  return 0;
}

}  // namespace

constexpr Subcommand kDoctor{
    .name = "doctor", .summary = "check whether this host can run sandboxes", .usage = kDoctorUsage, .run = doctor};

}  // namespace thaw::cli

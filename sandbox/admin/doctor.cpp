#include "thaw/doctor.h"

#include <sys/utsname.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/environment.h"
#include "base/jail/cgroup.h"
#include "base/jail/gaps.h"
#include "base/kvm_host.h"
#include "sandbox/store/installation.h"

namespace thaw {
namespace {

Finding examine(std::string subject, const auto& look) {
  try {
    return {.verdict = Finding::Verdict::kGood, .subject = subject, .detail = look()};
  } catch (const std::runtime_error& error) {
    return {.verdict = Finding::Verdict::kBlocking, .subject = std::move(subject), .detail = error.what()};
  }
}

std::string look_at_kvm() {
  const HostCpu cpu;
  open_kvm(cpu);
  return cpu.has_vmx() ? "usable, with Intel VT-x" : "usable, with AMD-V";
}

// Until 6.13, and the updates of 6.12, KVM moves a thread of its own into each VM's cgroup, which waits for all CPUs.
bool makes_vms_slowly() {
  utsname host{};
  ::uname(&host);
  return ::strverscmp(static_cast<const char*>(host.release), "6.12.5") < 0 &&
         !jail::read_if_there("/sys/module/kvm/parameters/nx_huge_pages").starts_with("never") &&
         jail::read_if_there("/proc/self/mounts").find("favordynmods") == std::string::npos;
}

std::string try_a_sandbox(const SandboxOptions& options, std::optional<jail::Gaps>& gaps) {
  Sandbox sandbox{options};
  gaps = sandbox.jail_gaps();
  const auto result = sandbox.run({.argv = {"true"}});
  if (result.shell_code() != 0) {
    throw HostError{"the command 'true' ended with code ", result.shell_code(), ": ",
                    printable(result.failure + result.err.data)};
  }
  return concat("ran a command in ", std::lround(result.metrics.start_ms + result.metrics.wall_ms), " ms");
}

void add_jail(std::vector<Finding>& findings, const jail::Gaps& gaps) {
  // In the order of their names.
  constexpr std::array<std::string_view, jail::kLayers.size()> kMeanings{
      "the monitor has its own mount, network, PID, IPC and UTS namespaces", "the monitor sees no file",
      "the monitor is not root, has no capability, and can gain none",
      "the monitor can make only the calls on its list", "the monitor's CPU, memory and tasks are bounded"};
  for (std::size_t i = 0; i < kMeanings.size(); ++i) {
    const auto gap = gaps.find(std::string{jail::kLayers.at(i)});
    findings.push_back({gap == gaps.end() ? Finding::Verdict::kGood : Finding::Verdict::kWarning, "jail",
                        concat(jail::kLayers.at(i), gap == gaps.end() ? concat(": ", kMeanings.at(i))
                                                                      : " is missing: " + printable(gap->second))});
  }
}

}  // namespace

std::vector<Finding> examine_host(const SandboxOptions& options) {
  const auto installation = [&] { return Installation{options.locations}; };
  std::vector findings{
      examine("KVM", look_at_kvm),
      examine("monitor", [&] { return printable(installation().monitor()); }),
      examine("keeper", [&] { return printable(installation().keeper()); }),
      examine("packer", [&] { return printable(installation().packer()); }),
      examine("proxy", [&] { return printable(installation().proxy()); }),
      examine("kernel", [&] { return printable(installation().kernel().path); }),
      examine("init", [&] { return printable(installation().initrd().path); }),
      examine("image", [&] { return printable(installation().image(options.image).path); }),
      examine("state", [&] { return printable(installation().make_state_folder("templates")); }),
  };
  std::optional<jail::Gaps> gaps;
  if (std::ranges::count(findings, Finding::Verdict::kBlocking, &Finding::verdict) == 0) {
    findings.push_back(examine("sandbox", [&] { return try_a_sandbox(options, gaps); }));
  }
  if (makes_vms_slowly()) {
    findings.push_back(
        {Finding::Verdict::kWarning, "speed",
         "this kernel can take tens of milliseconds to make a VM; use Linux 6.13 or later, or run "
         "`sudo mount -o remount,favordynmods /sys/fs/cgroup`, or on a CPU without the iTLB multihit flaw "
         "boot with kvm.nx_huge_pages=never"});
  }
  if (find_variable("THAW_EMULATED_CLOCK")) {
    findings.push_back({Finding::Verdict::kWarning, "host",
                        "emulated: slow, and no security boundary; use hardware KVM for real work"});
  }
  findings.push_back(
      {Finding::Verdict::kGood, "isolation", "a VM for each sandbox, with no network device; code runs as uid 1000"});
  if (gaps) add_jail(findings, *gaps);
  return findings;
}

}  // namespace thaw

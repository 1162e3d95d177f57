#include "guest/init/jobs.h"

#include <algorithm>
#include <csignal>

namespace thaw::init {
namespace {

std::shared_ptr<Job> find_running(const auto& jobs, const std::string& name) {
  const auto found = jobs.find(name);
  return found == jobs.end() || !found->second || found->second->has_ended() ? nullptr : found->second;
}

std::string run_message(const exec::Exec& request) {
  std::string message;
  const auto add = [&](std::string_view kind, std::string_view text, const std::vector<std::string>& fields) {
    message += concat(kind, '\0', fields.size(), '\0', text, '\0');
    for (const auto& field : fields) message.append(field).push_back('\0');
  };
  add("run", request.workdir, request.argv);
  add("env", "", request.env);
  return message;
}

}  // namespace

std::shared_ptr<Job> Jobs::find_or_start(const exec::Exec& request) {
  if (request.context.empty()) return start(request);
  if (auto job = find_running(contexts_, request.context)) return job;
  auto job = start(request);
  const auto before = std::exchange(contexts_[request.context], job);
  job->hides_a_loss = before && before->hides_a_loss;
  return job;
}

std::shared_ptr<Job> Jobs::start(const exec::Exec& request) {
  for (const auto& warm : request.warm) {
    if (auto spare = take_spare(warm, request)) return spare;
  }
  const bool alone = holds_only_warm_ones();
  return all_.emplace_back(std::make_shared<Job>(slots_.take(request.user), request, alone));
}

std::shared_ptr<Job> Jobs::take_spare(const std::string& warm, const exec::Exec& request) {
  const auto source = find_running(contexts_, warm);
  if (!source || source->slot().owner != request.user) return nullptr;
  auto spare = find_running(spares_, warm);
  spares_[warm] = nullptr;
  if (!spare) spare = all_.emplace_back(std::make_shared<Job>(slots_.take(request.user), *source, false));
  spare->is_warm = false;
  spare->slot().cgroup.limit_processes(request.processes);
  spare->tell_first(run_message(request));
  return spare;
}

std::shared_ptr<Job> Jobs::prepare_spare(const std::string& warm) {
  if (auto spare = find_running(spares_, warm)) return spare;
  const auto source = find_running(contexts_, warm);
  if (!source) throw std::system_error{ESRCH, std::generic_category()};
  source->is_warm = true;
  return spares_[warm] = all_.emplace_back(std::make_shared<Job>(slots_.take(source->slot().owner), *source, true));
}

bool Jobs::holds_only_warm_ones() {
  const auto is_harmless = [](const auto& job) { return job->is_dormant() || job->is_gone(); };
  if (std::ranges::all_of(all_, is_harmless)) return true;
  for (const auto& job : all_) job->sweep();
  return std::ranges::all_of(all_, is_harmless);
}

void Jobs::prepare() {
  for (const auto& job : all_) job->sweep();
  slots_.prepare();
}

void Jobs::on_child_exit(pid_t pid, int status) {
  for (const auto& job : all_) job->on_child_exit(pid, status);
}

void Jobs::on_forbidden_call(pid_t thread) {
  const auto job = std::ranges::find_if(all_, [&](const auto& one) { return one->slot().cgroup.holds(thread); });
  if (job == all_.end()) {
    ::kill(thread, SIGKILL);
  } else {
    (*job)->kill_for(exec::Exited::Reason::kForbidden);
  }
}

void Jobs::watch(Poller& poller) {
  if (all_.remove_if([](const auto& job) { return job->is_gone(); }) > 0) {
    std::erase_if(contexts_, [](const auto& entry) { return entry.second->is_gone() && !entry.second->hides_a_loss; });
  }
  for (const auto& job : all_) {
    if (!job->is_dormant()) job->watch(poller);
  }
}

}  // namespace thaw::init

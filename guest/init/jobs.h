#pragma once

#include <list>
#include <map>
#include <memory>

#include "guest/init/job.h"

namespace thaw::init {

// Every job in the guest. They belong to no connection, so that an interpreter's state outlives one.
class Jobs {
 public:
  // The job that is to run `request`. It may not be free yet.
  std::shared_ptr<Job> find_or_start(const exec::Exec& request);
  // Throws std::system_error if there is no such warm interpreter.
  std::shared_ptr<Job> prepare_spare(const std::string& warm);
  // Does now what the next command would otherwise wait for.
  void prepare();

  void on_child_exit(pid_t pid, int status);
  void on_forbidden_call(pid_t thread);
  void watch(Poller& poller);

 private:
  std::shared_ptr<Job> start(const exec::Exec& request);
  std::shared_ptr<Job> take_spare(const std::string& warm, const exec::Exec& request);
  bool holds_only_warm_ones();

  using Named = std::map<std::string, std::shared_ptr<Job>>;
  ProcessSlots slots_;
  std::list<std::shared_ptr<Job>> all_;
  Named contexts_, spares_;
};

}  // namespace thaw::init

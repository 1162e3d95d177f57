#include <condition_variable>
#include <deque>

#include "base/quiet_thread.h"
#include "base/units.h"
#include "sandbox/c/handles.h"
#include "sandbox/c/job_json.h"
#include "sandbox/exec/operation.h"
#include "sandbox/run/run.h"

using namespace thaw;
using namespace thaw::c;

namespace {

// Passes events from the job's thread to the caller, and tools' answers back.
class Mailbox {
 public:
  // Waits for room. After a failure it drops the event.
  void post(std::string event) {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [this] { return ending_ || waiting_bytes_ < kRoom; });
    if (ending_) return;
    waiting_bytes_ += event.size();
    events_.push_back(std::move(event));
    changed_.notify_all();
  }

  std::string ask(std::string call) {
    post(std::move(call));
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [this] { return ending_ || answer_; });
    auto answer = std::exchange(answer_, std::nullopt).value_or(Answer{.text = "the run was cancelled"});
    if (!answer.is_value) throw std::runtime_error{answer.text};
    return std::move(answer.text);
  }

  // What `next` throws once the events have been taken. The first one stands.
  void end(const std::exception_ptr& ending) {
    const std::lock_guard lock{mutex_};
    if (!ending_) ending_ = ending;
    changed_.notify_all();
  }

  std::string next(int timeout_ms) {
    std::unique_lock lock{mutex_};
    const auto time = timeout_ms < 0 ? kForever : std::chrono::milliseconds{timeout_ms};
    if (!changed_.wait_for(lock, time, [this] { return ending_ || !events_.empty(); })) return "{}";
    if (events_.empty()) std::rethrow_exception(ending_);
    auto event = std::move(events_.front());
    events_.pop_front();
    waiting_bytes_ -= event.size();
    owes_answer_ = owes_answer_ || event.starts_with(kCallStart);
    changed_.notify_all();
    return event;
  }

  void answer(bool is_value, std::string text) {
    const std::lock_guard lock{mutex_};
    if (!std::exchange(owes_answer_, false)) throw BadInput{"no call waits for an answer"};
    answer_ = Answer{is_value, std::move(text)};
    changed_.notify_all();
  }

  static constexpr std::string_view kCallStart = R"({"call":)";

 private:
  static constexpr std::size_t kRoom = kMiB;

  struct Answer {
    bool is_value = false;
    std::string text;
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> events_;
  std::size_t waiting_bytes_ = 0;
  bool owes_answer_ = false;
  std::optional<Answer> answer_;
  std::exception_ptr ending_;
};

}  // namespace

struct thaw_job {  // NOLINT(readability-identifier-naming): C's name.
  thaw_job(thaw_sandbox* sandbox, thaw_pool* pool, JobRequest job) : request_{std::move(job.request)} {
    auto& tools = request_.command.tools;
    if (sandbox != nullptr) tools = sandbox->tools();
    // The name needs no quoting: a command is refused unless it is an identifier.
    for (const auto& name : job.tools) {
      tools[name] = [this, name](const ToolCall& call) {
        return mailbox.ask(concat(Mailbox::kCallStart, R"({"tool":")", name, R"(","args":)", call.args, R"(,"kwargs":)",
                                  call.kwargs, "}}"));
      };
    }
    thread_ = start_quiet_thread([this, sandbox, pool] {
      try {
        sandbox != nullptr ? run_in(sandbox->get()) : run_fresh(pool);
      } catch (const GuestError& refusal) {  // Of the request's files.
        mailbox.end(std::make_exception_ptr(BadInput{refusal.what()}));
      } catch (const std::exception&) {
        mailbox.end(std::current_exception());
      }
    });
  }
  thaw_job(const thaw_job&) = delete;
  thaw_job& operator=(const thaw_job&) = delete;
  ~thaw_job() {
    cancel();
    thread_.join();
  }

  // The command is stopped first, or it would go on from a tool's failure.
  void cancel() {
    stop_.request_stop();
    mailbox.end(cancelled());
  }

  Mailbox mailbox;

 private:
  static std::exception_ptr cancelled() {
    return std::make_exception_ptr(std::system_error{ECANCELED, std::generic_category()});
  }

  // The result is posted before the sandbox is torn down.
  void run_fresh(thaw_pool* pool) {
    const auto& command = request_.command;
    if (!command.code && command.argv.empty()) throw BadInput{"there is nothing to run; give code or a command"};
    check_host_paths(request_);
    auto shape = request_.sandbox;
    shape.workload = workload_of(command);
    if (pool != nullptr) return run_in(*pool->pool.take(shape));
    Sandbox sandbox{shape};
    run_in(sandbox);
  }

  void run_in(Sandbox& sandbox) {
    const auto stop = stop_.get_token();
    if (stop.stop_requested()) return;
    const auto pass_on = [this](const Output& output) {
      const auto* stream = output.stream == Output::Stream::kStdout ? "stdout" : "stderr";
      mailbox.post(concat("{\"", stream, R"(_base64":")", base64(output.data), "\"}"));
    };
    auto result = run_until(stop, sandbox, request_, {.on_output = pass_on});
    if (stop.stop_requested()) return;
    mailbox.post(result_event(std::move(result), sandbox.with(request_.command), stop));
    mailbox.end(std::make_exception_ptr(BadInput{"the job has given its result"}));
  }

  Request request_;
  std::stop_source stop_;
  std::thread thread_;
};

thaw_job* thaw_job_start(thaw_sandbox* sandbox, thaw_pool* pool, const char* request) {
  return guarded([&] {
    if (sandbox != nullptr && pool != nullptr) throw BadInput{"a job takes a sandbox or a pool, not both"};
    return new thaw_job{sandbox, pool, parse_job(request, pool != nullptr ? pool->options : JsonRequest{})};
  });
}

char* thaw_job_next(thaw_job* job, int timeout_ms) {
  return guarded([&] { return give(required(job, "the job")->mailbox.next(timeout_ms)); });
}

int thaw_job_answer(thaw_job* job, const char* value, const char* error) {
  return guarded([&] {
    required(job, "the job")->mailbox.answer(value != nullptr, value != nullptr ? value : required(error, "the error"));
  });
}

int thaw_job_cancel(thaw_job* job) {
  return guarded([&] { required(job, "the job")->cancel(); });
}

void thaw_job_free(thaw_job* job) { delete job; }

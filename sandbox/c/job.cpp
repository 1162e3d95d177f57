#include <condition_variable>
#include <deque>

#include "base/quiet_thread.h"
#include "base/units.h"
#include "sandbox/c/handles.h"

using namespace thaw;
using namespace thaw::c;

namespace {

// For all of a command's artifacts together, since they are held in memory.
constexpr std::uint64_t kArtifactBytes = 256 * kMiB;

// Passes events from the job's thread to the caller, and tools' answers back.
class EventQueue {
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
    if (!std::exchange(owes_answer_, false)) throw RequestError{"no call waits for an answer"};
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
  thaw_job(thaw_sandbox* sandbox, thaw_pool* pool, JsonRequest job) : request_{std::move(job.request)} {
    if (sandbox != nullptr) request_.command.tools.merge(sandbox->tools());
    request_.command.inline_artifacts = kArtifactBytes;
    options_ = {.on_output = [this](const Output& output) { events.post(output.json()); },
                .record = job.record,
                .cache = job.cache,
                .pool = pool != nullptr ? &pool->pool : nullptr,
                .on_result = std::bind_front(&thaw_job::post_result, this),
                .stop = stop_.get_token(),
                .on_call = std::bind_front(&thaw_job::call_tool, this)};
    thread_ = start_quiet_thread([this, sandbox] {
      try {
        sandbox != nullptr ? run(sandbox->get(), request_, options_) : run(request_, options_);
      } catch (const FileError& refusal) {  // Of the request's files.
        events.end(std::make_exception_ptr(RequestError{refusal.what()}));
      } catch (const std::exception&) {
        events.end(std::current_exception());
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
    events.end(std::make_exception_ptr(std::system_error{ECANCELED, std::generic_category()}));
  }

  EventQueue events;

 private:
  // The name needs no quoting: a command is refused unless it is an identifier.
  std::string call_tool(const std::string& name, const ToolCall& call) {
    return events.ask(concat(EventQueue::kCallStart, R"({"tool":")", name, R"(","args":)", call.args, R"(,"kwargs":)",
                             call.kwargs, "}}"));
  }

  void post_result(const Result& result) {
    if (stop_.stop_requested()) return;
    events.post(concat(R"({"result":)", result.json(), '}'));
    events.end(std::make_exception_ptr(RequestError{"the job has given its result"}));
  }

  Request request_;
  RunOptions options_;
  std::stop_source stop_;
  std::thread thread_;
};

thaw_job* thaw_job_start(thaw_sandbox* sandbox, thaw_pool* pool, const char* request) {
  return guarded([&] {
    if (sandbox != nullptr && pool != nullptr) throw RequestError{"a job takes a sandbox or a pool, not both"};
    return new thaw_job{sandbox, pool,
                        parse(required(request, "the request"), pool != nullptr ? pool->options : JsonRequest{})};
  });
}

char* thaw_job_next(thaw_job* job, int timeout_ms) {
  return guarded([&] { return give(required(job, "the job")->events.next(timeout_ms)); });
}

int thaw_job_answer(thaw_job* job, const char* value, const char* error) {
  return guarded([&] {
    required(job, "the job")->events.answer(value != nullptr, value != nullptr ? value : required(error, "the error"));
  });
}

int thaw_job_cancel(thaw_job* job) {
  return guarded([&] { required(job, "the job")->cancel(); });
}

void thaw_job_free(thaw_job* job) { delete job; }

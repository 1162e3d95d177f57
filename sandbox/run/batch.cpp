#include "thaw/batch.h"

#include <sched.h>
#include <sys/stat.h>

#include <condition_variable>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/quiet_thread.h"
#include "base/units.h"
#include "sandbox/model/command.h"
#include "sandbox/run/feeder.h"
#include "sandbox/run/request_json.h"
#include "sandbox/run/result_cache.h"
#include "sandbox/run/splitter.h"
#include "sandbox/vm/backend.h"
#include "thaw/pool.h"

namespace thaw {
namespace {

constexpr unsigned kMaxJobs = 1024;
// How far the jobs may get ahead of a slow request, or of a slow reader.
constexpr std::size_t kLookAheadPerJob = 64;
constexpr std::size_t kMaxWaitingBytes = 64 * kMiB;

unsigned count_jobs(unsigned asked) {
  if (asked > kMaxJobs) throw RequestError{"`jobs`: ", asked, " is too many; give up to ", kMaxJobs};
  if (asked != 0) return asked;
  cpu_set_t cpus;
  return ::sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? static_cast<unsigned>(CPU_COUNT(&cpus)) : 1;
}

std::optional<std::size_t> count_requests(int fd) {
  struct stat status{};
  if (::fstat(fd, &status) < 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  Splitter splitter;
  std::size_t total = 0;
  std::vector<char> buffer(64 * kKiB);
  for (auto offset = ::lseek(fd, 0, SEEK_CUR);;) {
    const auto count = ::pread(fd, buffer.data(), buffer.size(), offset);
    if (count < 0) return std::nullopt;
    offset += count;
    splitter.feed({buffer.data(), static_cast<std::size_t>(count)});
    if (count == 0) splitter.finish();
    while (splitter.next()) ++total;
    if (count == 0) return total;
  }
}

// Each look-up needs both, and would blame its own request for the lack of either.
void check_cache(const SandboxOptions& sandbox, std::chrono::milliseconds time_to_live) {
  const ResultCache cache{sandbox.locations, time_to_live};
  if (sandbox.from.empty()) image_digest(sandbox);
}

struct Answer {
  std::string json;
  bool failed = true;
  std::exception_ptr fatal;  // Ends the batch, in its turn.
};

// Jobs take turns to read a request, and leave their answers for the caller's thread.
class Batch {
 public:
  Batch(int input_fd, const BatchOptions& options)
      : options_{options},
        jobs_{count_jobs(options.jobs)},
        input_fd_{may_have_input(input_fd) ? input_fd : -1},
        pool_{options.base.sandbox, {.size = jobs_, .memory_bytes = options.memory_bytes}} {}
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;

  ~Batch() {
    {
      const std::lock_guard lock{mutex_};
      stopped_ = true;
    }
    stop_.raise();
    changed_.notify_all();
    for (auto& thread : threads_) thread.join();
  }

  BatchProgress run() {
    BatchProgress progress{.total = options_.on_progress ? count_requests(input_fd_) : std::nullopt};
    threads_.reserve(jobs_);
    for (unsigned job = 0; job < jobs_; ++job) threads_.push_back(start_quiet_thread([this] { work(); }));
    while (true) {
      if (options_.on_progress) options_.on_progress(progress);
      const auto answer = next_answer();
      if (!answer) return progress;
      if (answer->fatal) std::rethrow_exception(answer->fatal);
      if (options_.on_result) options_.on_result(answer->json);
      ++progress.done;
      if (answer->failed) ++progress.failed;
    }
  }

 private:
  std::optional<Answer> next_answer() {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [this] { return answers_.contains(given_) || given_ == end_; });
    if (given_ == end_) return std::nullopt;
    auto answer = std::move(answers_.extract(given_++).mapped());
    waiting_bytes_ -= answer.json.size();
    changed_.notify_all();
    return answer;
  }

  void work() {
    while (true) {
      std::unique_lock reading{reading_};
      const auto index = next_index_++;
      if (!await_turn(index)) return;
      Answer answer;
      try {
        const auto piece = read_piece();
        if (!piece) return end_at(index);
        reading.unlock();
        answer = answer_to(*piece);
      } catch (const std::exception&) {
        answer.fatal = std::current_exception();
        end_at(index + 1);
      }
      const std::lock_guard lock{mutex_};
      waiting_bytes_ += answer.json.size();
      answers_[index] = std::move(answer);
      changed_.notify_all();
    }
  }

  // Returns false if this request is not wanted.
  bool await_turn(std::size_t index) {
    std::unique_lock lock{mutex_};
    const auto is_over = [&] { return stopped_ || index >= end_; };
    changed_.wait(lock, [&] {
      return is_over() || (index - given_ < jobs_ * kLookAheadPerJob && waiting_bytes_ < kMaxWaitingBytes);
    });
    return !is_over();
  }

  void end_at(std::size_t index) {
    const std::lock_guard lock{mutex_};
    end_ = std::min(end_, index);
    changed_.notify_all();
  }

  std::optional<Splitter::Piece> read_piece() {
    while (true) {
      if (auto piece = splitter_.next(); piece || input_fd_ < 0) return piece;
      const auto count = read_input(input_fd_, buffer_, stop_);
      splitter_.feed({buffer_.data(), count});
      if (count != 0) continue;
      splitter_.finish();
      input_fd_ = -1;
    }
  }

  Answer answer_to(const Splitter::Piece& piece) {
    JsonRequest line{.request = options_.base};
    auto& request = line.request;
    const auto with_id = [&line](const std::string& json) { return concat("{\"id\":", line.id, ',', json.substr(1)); };
    const auto cause_of = [&](const std::exception& error) {
      return hide_secrets(with_field_names(error.what()),
                          with_defaults(request.command, request.sandbox.defaults).secrets);
    };
    const auto is_usual = [&] { return shape_of(request.sandbox) == shape_of(options_.base.sandbox); };
    const auto refuse = [&](const std::exception& error) {
      return Answer{.json = with_id(invalid_request_json(concat("line ", piece.line, ": ", cause_of(error))))};
    };
    try {
      if (!piece.problem.empty()) throw RequestError{piece.problem};
      read_request(piece.text, Author::kBatch, line);
      if (!is_usual() && !request.sandbox.from.empty())
        throw RequestError{"a saved sandbox keeps its image, memory, disk and cpus"};
      request.command.list_artifacts = true;
      const auto result = thaw::run(request, {.cache = options_.cache, .pool = &pool_});
      return {.json = with_id(result.json()), .failed = result.shell_code() != 0};
    } catch (const RequestError& error) {
      return refuse(error);
    } catch (const FileError& error) {
      return refuse(error);
    } catch (const std::runtime_error& error) {
      if (is_usual()) throw;  // No later request would fare better.
      return {.json = with_id(Result{{.status = Status::kVmFailure, .failure = cause_of(error)}}.json())};
    }
  }

  const BatchOptions& options_;
  const unsigned jobs_;
  const Event stop_;

  std::mutex reading_;  // Guards the four below, and is taken before `mutex_`.
  int input_fd_;
  Splitter splitter_;
  std::vector<char> buffer_ = std::vector<char>(64 * kKiB);
  std::size_t next_index_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::size_t, Answer> answers_;
  std::size_t given_ = 0, end_ = SIZE_MAX, waiting_bytes_ = 0;
  bool stopped_ = false;

  Pool pool_;
  std::vector<std::thread> threads_;
};

}  // namespace

BatchProgress run_batch(int input_fd, const BatchOptions& options) {
  check_defaults(options.base.command);
  check_options(options.base.sandbox);
  check_host_paths(options.base);
  if (options.cache) check_cache(options.base.sandbox, *options.cache);
  return Batch{input_fd, options}.run();
}

}  // namespace thaw

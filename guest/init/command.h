#pragma once

#include <array>

#include "guest/init/berth.h"
#include "guest/init/operation.h"

namespace thaw::init {

// A command is over when its first process ends. What that left running goes on, and its output is thrown away.
class Command final : public Operation {
 public:
  Command(const exec::Exec& request, Replies replies, Berths& berths);
  ~Command() override;

  void on_input(std::string_view data) override;
  void on_input_end() override;
  void on_output_credit(std::uint32_t amount) override { credit_ += amount; }
  void on_signal(int number) override;
  void on_child_exit(pid_t pid, int status) override;

  void watch(Poller& poller) override;
  bool finished() const override { return exited_ && !outputs_[0].pipe && !outputs_[1].pipe; }

 private:
  struct Output {
    exec::Type type;
    UniqueFd& pipe;
  };

  Replies& replies();
  void feed();
  std::size_t forward(Output& output, std::size_t limit);
  void drain(Output& output);
  exec::Exited describe_exit(int status, std::uint64_t ended_tsc) const;

  std::uint64_t begun_tsc_ = __builtin_ia32_rdtsc();
  Replies replies_;
  Berths& berths_;
  Berth berth_;
  pid_t pid_ = 0;
  Clock::time_point started_, deadline_;
  bool announced_ = false, timed_out_ = false, exited_ = false;

  UniqueFd& input_ = berth_.input.write_end;
  ByteQueue waiting_input_;
  bool input_ended_ = false;

  std::array<Output, 2> outputs_{
      {{exec::Type::kStdout, berth_.out.read_end}, {exec::Type::kStderr, berth_.err.read_end}}};
  std::int64_t credit_ = exec::kOutputWindow;
};

}  // namespace thaw::init

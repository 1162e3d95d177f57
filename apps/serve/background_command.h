#pragma once

#include <functional>
#include <list>
#include <mutex>

#include "apps/serve/description.h"
#include "base/io.h"
#include "thaw/process.h"

namespace thaw::serve {

// A command that outlives the request that started it. Its output goes to whoever listens at the time.
class BackgroundCommand {
 public:
  // Listens while it lasts. One that blocks holds up the command.
  class Listener {
   public:
    Listener(BackgroundCommand& job, OutputHandler handler);
    Listener(const Listener&) = delete;
    Listener& operator=(const Listener&) = delete;
    ~Listener();

   private:
    BackgroundCommand& job_;
    std::list<OutputHandler>::iterator entry_;
  };

  BackgroundCommand(Process process, CommandInfo info, bool has_input, bool has_terminal);

  const CommandInfo& info() const { return info_; }
  bool has_terminal() const { return has_terminal_; }

  void write(std::string_view input);  // Throws http::Error if it takes none.
  void close_input() { process_.close_input(); }
  void resize(TerminalSize size) { process_.resize(size); }
  void signal(int number) { process_.signal(number); }

  // One thread calls this, which returns at the command's end. `then` comes before anybody is told of that.
  void pump(const std::function<void()>& then);

  int ended_fd() const { return ended_.fd(); }
  const Result& result() const { return result_; }  // Once that is readable.

 private:
  Process process_;
  CommandInfo info_;
  const bool has_input_, has_terminal_;
  std::mutex input_mutex_, output_mutex_;
  std::list<OutputHandler> handlers_;
  Event ended_;
  Result result_;
};

}  // namespace thaw::serve

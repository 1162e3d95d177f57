#pragma once

#include "base/unique_fd.h"
#include "guest/init/operation.h"

namespace thaw::init {

// Writes a file with its user's rights, making the folders above it.
class FileWriter final : public Operation {
 public:
  FileWriter(const exec::WriteFile& request, Replies replies);

  void on_input(std::string_view data) override;
  void on_input_end() override { finish(0); }
  bool finished() const override { return !file_; }

 private:
  void finish(int error);

  Replies replies_;
  UniqueFd file_;
};

}  // namespace thaw::init

#pragma once

#include <functional>
#include <memory>

#include "sandbox/command.h"
#include "sandbox/operation.h"

namespace thaw {

// The guest's files, as one user in one folder sees them. Each call throws as `Operation::finish` does.
class GuestFiles {
 public:
  // Returns false to stop.
  template <typename Item>
  using Sink = std::function<bool(Item)>;

  GuestFiles(std::shared_ptr<Session> session, Place place) : session_{std::move(session)}, place_{std::move(place)} {}

  // The caller writes a file's contents, closes the input, and finishes.
  std::unique_ptr<Operation> create(exec::Entry entry) const;
  void write(const exec::Entry& entry, std::string_view contents = {}) const;

  // These two return false if they were stopped. Paths stay as the guest gave them, unchecked.
  bool read(const std::string& path, const Sink<std::string_view>& sink) const;
  bool walk(exec::Walk request, const Sink<exec::Entry>& sink) const;

  bool is_folder(const std::string& path) const;

 private:
  std::shared_ptr<Session> session_;
  Place place_;
};

std::string cannot(std::string_view verb, std::string_view guest_path);

}  // namespace thaw

#pragma once

#include <sys/stat.h>

#include "guest/init/operation.h"
#include "guest/init/tree_walk.h"
#include "guest/protocol/files.h"

namespace thaw::init {

// Goes through a tree with its user's rights, a few names in each round.
class TreeOperation : public Operation {
 public:
  void watch(Poller& poller) final;

 protected:
  TreeOperation(exec::User user, Replies replies) : Operation{replies}, user_{user} {}

  virtual void visit(const TreeWalk::Item& item) = 0;
  virtual int conclude() { return 0; }  // Returns an errno.

  TreeWalk walk_;
  std::string found_;  // Is sent at the end of the round.

 private:
  exec::User user_;
};

class Walker final : public TreeOperation {
 public:
  Walker(const exec::Walk& request, Replies replies);

 private:
  void visit(const TreeWalk::Item& item) override;
  void add(const TreeWalk::Item& item, const struct stat& status);

  std::optional<std::int64_t> changed_since_ns_;
  dev_t device_ = 0;
};

class Inspector final : public TreeOperation {
 public:
  Inspector(const exec::Inspect& request, Replies replies);

 private:
  void visit(const TreeWalk::Item& item) override;

  std::uint32_t depth_;
};

class Remover final : public TreeOperation {
 public:
  Remover(const exec::Remove& request, Replies replies);

 private:
  void visit(const TreeWalk::Item& item) override;
  int conclude() override;

  std::vector<std::string> folders_;  // Each before those in it.
  int error_ = 0;
};

exec::FileStatus status_of(const TreeWalk::Item& item, const struct stat& status);

}  // namespace thaw::init

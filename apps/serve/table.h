#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace thaw::serve {

// Shared objects by name, for any thread.
template <typename Key, typename Value>
class Table {
 public:
  using Pointer = std::shared_ptr<Value>;

  // Returns what has the key afterwards, which is what had it before, if anything did.
  Pointer add(const Key& key, const Pointer& value) {
    const std::lock_guard lock{mutex_};
    return entries_.try_emplace(key, value).first->second;
  }

  Pointer find(const Key& key) const {
    const std::lock_guard lock{mutex_};
    const auto found = entries_.find(key);
    return found == entries_.end() ? nullptr : found->second;
  }

  Pointer remove(const Key& key) {
    const std::lock_guard lock{mutex_};
    const auto node = entries_.extract(key);
    return node ? node.mapped() : nullptr;
  }

  std::vector<Pointer> all() const {
    const std::lock_guard lock{mutex_};
    std::vector<Pointer> values;
    values.reserve(entries_.size());
    for (const auto& [key, value] : entries_) values.push_back(value);
    return values;
  }

 private:
  mutable std::mutex mutex_;
  std::map<Key, Pointer> entries_;
};

}  // namespace thaw::serve

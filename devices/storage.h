#pragma once

#include <cstdint>

#include "base/unique_fd.h"
#include "devices/buffers.h"

namespace thaw {

enum class DiskKind : std::uint8_t { kWritable = 0, kReadOnly = 1, kScratch = 2 };

// What holds a disk's contents. The block device has checked each range: it is whole blocks, within the disk.
// A result of false is an I/O error for the guest.
class Storage {
 public:
  static constexpr std::uint32_t kSectorSize = 512;

  struct Shape {
    DiskKind kind = DiskKind::kWritable;
    std::uint64_t bytes = 0;
    constexpr std::uint32_t block_size() const { return kind == DiskKind::kScratch ? 8 * kSectorSize : kSectorSize; }
    bool operator==(const Shape&) const = default;
    void fields(auto& codec) { codec(kind, bytes); }
  };

  Storage() = default;
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  virtual ~Storage() = default;

  virtual Shape shape() const = 0;
  virtual bool read(std::uint64_t offset, Writer& data) const = 0;
  virtual bool write(std::uint64_t offset, Reader& data) = 0;
  virtual bool flush() = 0;
  // Only a scratch disk is asked to.
  virtual void discard(std::uint64_t /*offset*/, std::uint64_t /*size*/) {}
};

// A disk that is a file. A last, partial sector of the file is not shown.
class FileStorage final : public Storage {
 public:
  FileStorage(UniqueFd file, bool read_only);

  Shape shape() const override { return shape_; }
  bool read(std::uint64_t offset, Writer& data) const override;
  bool write(std::uint64_t offset, Reader& data) override;
  bool flush() override;

 private:
  UniqueFd file_;
  Shape shape_;
};

}  // namespace thaw

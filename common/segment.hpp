// Shared memory that is written once and then never changes.
//
// A segment is a sealed memfd. It has no name, so it vanishes with the last process that holds it
// and takes no room in /dev/shm, and the kernel refuses any change after the seal, so a reader can
// trust what it has checked.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "common/unique_fd.hpp"

namespace boost::interprocess {
class mapped_region;  // NOLINT(readability-identifier-naming)
}

namespace shardprof {

/// A segment's bytes in this process. Copies share one mapping, which ends with the last of them.
class Mapping {
 public:
  explicit Mapping(std::shared_ptr<boost::interprocess::mapped_region> region);
  std::span<std::byte> bytes() const;

 private:
  std::shared_ptr<boost::interprocess::mapped_region> region_;
};

class Segment {
 public:
  struct Piece {
    std::size_t offset = 0;
    std::span<const std::byte> bytes;
  };
  /// Creates `size` bytes, which are zero outside the pieces, and seals them.
  static Segment publish(std::size_t size, const std::vector<Piece>& pieces);
  /// Takes over a descriptor from another process; throws unless it is a sealed segment.
  static Segment adopt(UniqueFd fd);

  Mapping map_read_only() const;
  /// Writable, but what is written stays in this process.
  Mapping map_copy_on_write() const;

  std::size_t size() const { return size_; }
  int fd() const { return fd_.get(); }

 private:
  Segment(UniqueFd fd, std::size_t size) : fd_(std::move(fd)), size_(size) {}

  UniqueFd fd_;
  std::size_t size_;
};

/// The exception: memory that two processes both write to. Only its size is sealed.
class SharedBuffer {
 public:
  static SharedBuffer create(std::size_t size);
  static SharedBuffer adopt(UniqueFd fd);

  std::span<std::byte> bytes() const { return mapping_.bytes(); }
  int fd() const { return fd_.get(); }

 private:
  SharedBuffer(UniqueFd fd, std::size_t size);

  UniqueFd fd_;
  Mapping mapping_;
};

}  // namespace shardprof

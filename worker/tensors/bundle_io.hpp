// Puts values into shared memory and takes them out; common/shared_memory.hpp has the layout.
#pragma once

#include <ATen/core/ivalue.h>

#include "common/shared_memory.hpp"

namespace shardprof {

/// The tensors must be on the CPU.
Bundle publish_bundle(const c10::IValue& value);

/// Must put the pieces into that many bytes, which start on a page.
using WritePieces =
    std::function<void(std::size_t size, const std::vector<Segment::Piece>& pieces)>;

/// For memory other than a segment.
BundleLayout pack_bundle(const c10::IValue& value, const WritePieces& write);
/// Its tensors view `memory`.
c10::IValue unpack_bundle(const BundleLayout& layout, std::span<std::byte> memory);

/// A bundle as the input of pass after pass. Its pages stay shared until a layer writes to them.
class BundleReader {
 public:
  explicit BundleReader(Bundle bundle);

  /// The value as it was published, whatever was done to those returned before. It is valid while
  /// this reader lives, and until the next call.
  c10::IValue fresh_value();

  /// Copies every page now, so that a layer's first write to one takes no page fault.
  void unshare();

  /// Of the values returned so far, what is still referred to. Keeping one takes no memory here,
  /// where all view the same, but would in a real stage.
  std::uint64_t retained_bytes();

 private:
  BundleLayout layout_;
  Mapping original_;
  Mapping working_;
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, std::uint64_t>> given_;
};

}  // namespace shardprof

// The values that pass from one layer to the next, in shared memory.
//
// Tensor data lies in one segment with its strides and aliasing intact, so the reader wraps it
// without a copy. Everything else (tuples, lists, dicts, numbers, None) is a small pickle that
// refers to the tensors by their place in `table`. Only workers read the pickle and the table.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/segment.hpp"
#include "common/tensors.hpp"

namespace shardprof {

using Bytes = std::vector<std::uint8_t>;

/// A run of the segment that one or more tensors view.
struct StorageLayout {
  std::uint64_t offset_bytes = 0;
  std::uint64_t size_bytes = 0;
};

struct TensorLayout {
  std::uint64_t storage = 0;
  /// The storage holds a pickle of the tensor, which strides cannot describe (sparse, quantized).
  bool pickled = false;
  bool mkldnn = false;  // it crosses as a dense tensor, and is converted back
  std::string dtype;
  Shape sizes;
  Shape strides;
  std::int64_t offset_elements = 0;
};

struct BundleLayout {
  Bytes structure;
  std::vector<StorageLayout> storages;
  std::vector<TensorLayout> table;
  std::vector<TensorInfo> tensors;  // every tensor in order of appearance, for reports
};

struct Bundle {
  BundleLayout layout;
  Segment segment;
};

}  // namespace shardprof

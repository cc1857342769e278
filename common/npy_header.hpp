// The start of a NumPy .npy file: a magic string, a version, a length, and that many bytes of a
// Python dict literal, such as {'descr': '<f4', 'fortran_order': False, 'shape': (8, 3), }.
#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "common/tensors.hpp"

namespace shardprof {

constexpr std::string_view npy_magic = "\x93NUMPY";

struct NpyHeader {
  TensorInfo tensor;
  bool fortran_order = false;
  std::size_t swap_bytes = 1;  // the runs of bytes to reverse for this machine's byte order
};

/// `read` fills its argument with the next bytes, or throws. Throws `Error` on a damaged header,
/// and on arrays of anything but numbers, so nothing is ever unpickled.
NpyHeader read_npy_header(const std::function<void(std::span<char>)>& read);

}  // namespace shardprof

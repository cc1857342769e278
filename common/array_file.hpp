// NumPy's .npy files, and .npz archives of them, plain or compressed.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/tensors.hpp"

namespace shardprof {

// The start of a NumPy .npy file: a magic string, a version, a length, and that many bytes of a
// Python dict literal, such as {'descr': '<f4', 'fortran_order': False, 'shape': (8, 3), }.

constexpr std::string_view npy_magic = "\x93NUMPY";

struct NpyHeader {
  TensorInfo tensor;
  bool fortran_order = false;
  std::size_t swap_bytes = 1;  // the runs of bytes to reverse for this machine's byte order
};

/// `read` fills its argument with the next bytes, or throws. Throws `Error` on a damaged header,
/// and on arrays of anything but numbers, so nothing is ever unpickled.
NpyHeader read_npy_header(const std::function<void(std::span<char>)>& read);

/// Given an array's name and header, returns room for all of its bytes, or none to skip them.
using ArraySink = std::function<std::span<char>(const std::string& name, const NpyHeader& header)>;

/// Reads each array in the file's order, in this machine's byte order. A .npy's has no name.
void read_arrays(const std::string& path, const ArraySink& sink);

/// The names in a zip archive; empty if it is not a whole one.
std::vector<std::string> zip_entry_names(const std::string& path);

}  // namespace shardprof

// NumPy's .npy files, and .npz archives of them, plain or compressed.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "common/npy_header.hpp"

namespace shardprof {

/// Given an array's name and header, returns room for all of its bytes, or none to skip them.
using ArraySink = std::function<std::span<char>(const std::string& name, const NpyHeader& header)>;

/// Reads each array in the file's order, in this machine's byte order. A .npy's has no name.
void read_arrays(const std::string& path, const ArraySink& sink);

/// The names in a zip archive; empty if it is not a whole one.
std::vector<std::string> zip_entry_names(const std::string& path);

}  // namespace shardprof

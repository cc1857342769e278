#pragma once

#include <compare>
#include <string>

namespace shardprof {

/// Layers `first` to `last`, counted from 1, both included.
struct LayerRange {
  int first = 0;
  int last = 0;

  int size() const { return last - first + 1; }
  auto operator<=>(const LayerRange&) const = default;
};

/// "3" or "3-7".
inline std::string layers_cell(const LayerRange& range) {
  return std::to_string(range.first) + (range.size() == 1 ? "" : "-" + std::to_string(range.last));
}

/// "layer 3" or "layers 3-7".
inline std::string to_string(const LayerRange& range) {
  return (range.size() == 1 ? "layer " : "layers ") + layers_cell(range);
}

}  // namespace shardprof

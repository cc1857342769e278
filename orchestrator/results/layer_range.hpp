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

/// "layer 3" or "layers 3-7".
inline std::string to_string(const LayerRange& range) {
  if (range.size() == 1) return "layer " + std::to_string(range.first);
  return "layers " + std::to_string(range.first) + "-" + std::to_string(range.last);
}

}  // namespace shardprof

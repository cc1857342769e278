// Chooses where layers start, and what they are called. Nothing in this folder needs LibTorch.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "common/manifest.hpp"
#include "common/text.hpp"
#include "worker/runtimes/cuts/outline.hpp"

namespace shardprof {

/// "a, b, c and 9 more", without repeats: enough for one line.
inline std::string name_list(const std::vector<std::string>& names) {
  constexpr std::size_t most_shown = 3;
  std::vector<std::string> distinct;
  for (const std::string& name : names) {
    if (std::ranges::find(distinct, name) == distinct.end()) distinct.push_back(name);
  }
  const std::size_t hidden = distinct.size() - std::min(distinct.size(), most_shown);
  distinct.resize(distinct.size() - hidden);
  return join(distinct, ", ") + (hidden > 0 ? " and " + std::to_string(hidden) + " more" : "");
}

enum class Granularity { none, block, sublayer };

/// As the user names it, or leaves it empty.
Granularity granularity_of(const std::string& name, bool has_named_cuts);

/// All but `begin` are as in `LayerInfo`.
struct PlannedLayer {
  std::string name;
  std::string kind;
  std::vector<std::string> modules;
  std::size_t begin = 0;  // its first step
  Structure structure;
  std::string heaviest_module;
};

struct CutPlan {
  std::vector<PlannedLayer> layers;   // in order, from step 0
  std::vector<std::string> warnings;  // of cuts that the granularity calls for but cannot have
};

/// The cuts of the granularity, and those in `named`.
CutPlan choose_layers(const Outline& outline, Granularity granularity, const Starts& named);

// The cuts of `--at`.

/// Cuts before every call of each named module. Names with no step between them give one cut.
/// Throws if a name is wrong or its cut is impossible.
Starts cut_at_names(const Outline& outline, const std::vector<std::string>& names);

/// Why no cut can be made before the module; empty if one can.
std::string obstacle_before(const Outline& outline, const std::string& module);

}  // namespace shardprof

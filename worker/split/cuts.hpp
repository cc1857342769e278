// Chooses where layers start, and what they are called.
#pragma once

#include <string>
#include <vector>

#include "worker/split/outline.hpp"

namespace shardprof {

struct LayerStart {
  std::size_t step = 0;
  std::string name;
};

/// Cuts before every call of each named module; with no names, before each child that `forward`
/// calls. The result is in order and starts with step 0. Names with no step between them give one
/// cut. Throws if a named cut is impossible.
std::vector<LayerStart> choose_layers(const Outline& outline, const std::vector<std::string>& at);

}  // namespace shardprof

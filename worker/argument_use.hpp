#pragma once

#include <torch/csrc/jit/api/module.h>

#include <optional>
#include <vector>

namespace shardprof {

/// What a module's code demands of an argument that reaches a weight with its values unchanged.
struct ArgumentUse {
  std::int64_t limit = 0;                // it indexes a table of this many rows, as token ids do
  std::optional<c10::ScalarType> dtype;  // it is multiplied with weights of this type
};

/// One for each argument of `forward` after `self`.
std::vector<ArgumentUse> find_argument_uses(const torch::jit::Module& module);

}  // namespace shardprof

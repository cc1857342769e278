// Dropout and batch norm, whose mode a trace fixes.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

namespace shardprof {

struct FixedMode {
  enum class Kind { none, dropout, batch_norm };

  Kind kind = Kind::none;  // also where the mode changes nothing, or is not fixed
  bool trains = false;
};

FixedMode fixed_mode_of(const torch::jit::Node* node);

}  // namespace shardprof

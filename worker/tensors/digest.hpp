// Compares what a model gives with what its parts give, without keeping all of either.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "common/tensors.hpp"

namespace shardprof {

/// What is compared of an output.
struct Digest {
  std::vector<TensorInfo> tensors;
  std::vector<at::Tensor> elements;  // of each tensor and each floating-point number
  std::string rest;                  // its structure and its other values
};

Digest digest_of(const c10::IValue& value);

/// How the parts' output differs from the whole's; empty if it does not.
std::string difference(const Digest& parts, const Digest& whole, bool are_fused = false);

}  // namespace shardprof

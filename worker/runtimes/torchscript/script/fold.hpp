// What can be known of a single operation without running the model.
#pragma once

#include <functional>
#include <optional>
#include <torch/csrc/jit/ir/ir.h>
#include <vector>

namespace shardprof {

/// Holds no tensor and no object at any depth.
bool is_plain(const c10::Type& type);

/// A built-in operator that changes nothing and whose result depends on its inputs alone.
bool is_pure(const torch::jit::Node* node);

/// Reads a tensor's sizes or type, which unlike its data and device are the same everywhere.
bool asks_for_shape(const torch::jit::Node* node);

using KnownValue = std::function<std::optional<c10::IValue>(const torch::jit::Value*)>;

/// What `node` would give for `inputs`, if that is a constant or a value that `graph` has already.
std::optional<std::vector<torch::jit::Value*>> fold(const torch::jit::Node* node,
                                                    const std::vector<torch::jit::Value*>& inputs,
                                                    torch::jit::Graph& graph,
                                                    const KnownValue& known);

}  // namespace shardprof

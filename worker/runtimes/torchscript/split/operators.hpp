// What the operators of a flat model are, in the terms of its outline and of messages.
#pragma once

#include <string>
#include <vector>

#include "worker/runtimes/torchscript/script/flat_model.hpp"

namespace shardprof {

/// "add" for aten::add and aten::add_, and "conv" for any convolution.
std::string operator_name(const jit::Node* node);

/// As in `Step`. Of a branch, that of its largest arm.
std::size_t work_of(const jit::Node* node);

/// "module a.b", whose own code has the node, or "forward".
std::string place_of(const FlatModel& model, const jit::Node* node);

/// One for each kind of operator that behaves as in training, which eval mode cannot undo in a
/// trace.
std::vector<std::string> training_mode_warnings(const FlatModel& model);

}  // namespace shardprof

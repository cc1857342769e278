#include "worker/runtimes/torchscript/script/modes.hpp"

#include <torch/csrc/jit/ir/constants.h>

namespace shardprof {
namespace {

/// Null if the operator has no argument of that name.
const torch::jit::Value* argument(const torch::jit::Node* node, const std::string& name) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  const std::optional<int> index = schema ? schema->argumentIndexWithName(name) : std::nullopt;
  return index ? node->input(*index) : nullptr;
}

c10::IValue constant_argument(const torch::jit::Node* node, const std::string& name) {
  const torch::jit::Value* value = argument(node, name);
  return value != nullptr ? torch::jit::toIValue(value).value_or(c10::IValue()) : c10::IValue();
}

}  // namespace

FixedMode fixed_mode_of(const torch::jit::Node* node) {
  if (!node->kind().is_aten()) return {};
  const auto is_positive = [&](const char* name) {
    const c10::IValue value = constant_argument(node, name);
    return value.isDouble() && value.toDouble() > 0;
  };
  if (is_positive("dropout_p")) return {FixedMode::Kind::dropout, true};
  if (const c10::IValue mode = constant_argument(node, "train");
      mode.isBool() && (is_positive("p") || is_positive("dropout"))) {
    return {FixedMode::Kind::dropout, mode.toBool()};
  }
  // A batch norm that keeps no running statistics uses the batch's in eval mode too.
  const torch::jit::Value* mean = argument(node, "running_mean");
  const c10::IValue mode = constant_argument(node, "training");
  if (mean == nullptr || mean->mustBeNone() || !mode.isBool()) return {};
  return {FixedMode::Kind::batch_norm, mode.toBool()};
}

}  // namespace shardprof

#include "worker/runtimes/torchscript/split/operators.hpp"

#include <set>

#include "worker/runtimes/cuts/cuts.hpp"
#include "worker/runtimes/torchscript/script/modes.hpp"
#include "worker/runtimes/torchscript/script/script_file.hpp"

namespace shardprof {
namespace {

std::string module_of(const FlatModel& model, const jit::Node* node) {
  const auto found = model.owners.find(node);
  return found == model.owners.end() ? "" : found->second;
}

}  // namespace

std::string operator_name(const jit::Node* node) {
  std::string name = node->kind().toUnqualString();
  name.erase(0, name.find_first_not_of('_'));
  name.erase(name.find_last_not_of('_') + 1);
  return name.starts_with("conv") && !name.starts_with("convert") ? "conv" : name;
}

std::size_t work_of(const jit::Node* node) {
  std::size_t most = 0;
  for (const jit::Block* block : node->blocks()) {
    std::size_t work = 0;
    for (const jit::Node* inner : block->nodes()) work += work_of(inner);
    most = std::max(most, work);
  }
  if (node->kind().is_prim()) return most;

  static const std::set<std::string> products = {
      "addmm", "baddbmm",   "bilinear", "bmm", "conv",     "einsum",   "gru",      "gru_cell",
      "lstm",  "lstm_cell", "matmul",   "mm",  "rnn_relu", "rnn_tanh", "tensordot"};
  const std::string name = operator_name(node);
  // Fused operators count for what they replace, so that they look like blocks.
  if (name == fused_encoder_layer) return 5;
  if (name == "native_multi_head_attention") return 3;
  if (products.contains(name) || name.starts_with("linear") || name.ends_with("attention"))
    return 1;
  // Nobody writes a custom operator for something cheap.
  const bool custom =
      !node->kind().is_aten() && node->kind().ns().toUnqualString() != std::string("quantized");
  return custom ? 1 : 0;
}

std::string place_of(const FlatModel& model, const jit::Node* node) {
  const std::string module = module_of(model, node);
  return module.empty() ? "forward" : "module " + module;
}

std::vector<std::string> training_mode_warnings(const FlatModel& model) {
  std::vector<std::string> dropouts;
  std::vector<std::string> norms;
  for_each_node(model.graph->block(), [&](const jit::Node* node) {
    const FixedMode mode = fixed_mode_of(node);
    if (!mode.trains) return;
    const std::string module = module_of(model, node);
    (mode.kind == FixedMode::Kind::dropout ? dropouts : norms)
        .push_back(module.empty() ? place_of(model, node) : module);
  });
  std::vector<std::string> warnings;
  const auto warn = [&](const char* what, const std::vector<std::string>& names,
                        const char* effect) {
    if (names.empty()) return;
    warnings.push_back(c10::str(what, " is fixed in training mode in ", name_list(names), ", so ",
                                effect, "; call eval() on the model before tracing it"));
  };
  warn("dropout", dropouts, "outputs are random and times too long");
  warn("batch norm", norms, "each output depends on the whole batch and times are too long");
  return warnings;
}

}  // namespace shardprof

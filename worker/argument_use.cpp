#include "worker/argument_use.hpp"

#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <algorithm>
#include <set>

namespace shardprof {
namespace {

namespace jit = torch::jit;
namespace aten = c10::aten;

bool is_among(const jit::Node* node, std::initializer_list<c10::Symbol> kinds) {
  return std::ranges::count(kinds, node->kind()) > 0;
}

bool only_rearranges(const jit::Node* node) {
  return is_among(
      node, {aten::view, aten::reshape, aten::flatten, aten::contiguous, aten::clone, aten::detach,
             aten::squeeze, aten::unsqueeze, aten::slice, aten::select, aten::expand, aten::t,
             aten::transpose, aten::permute, c10::prim::unchecked_cast});
}

class Follower {
 public:
  explicit Follower(const jit::Module& module) : module_(module) {}

  ArgumentUse use_of(const jit::Value* argument) && {
    follow(argument, false);
    return found_;
  }

 private:
  void follow(const jit::Value* value, bool converted) {
    if (!seen_.insert(value).second) return;
    for (const auto& [user, offset] : value->uses()) {
      const jit::Node* owner = user->owningBlock()->owningNode();
      if (user->kind() == c10::prim::Return && owner != nullptr && owner->kind() == c10::prim::If) {
        follow(owner->output(offset), converted);
      } else if (offset == 0 && (only_rearranges(user) || user->kind() == aten::to)) {
        follow(user->output(), converted || user->kind() == aten::to);
      } else {
        note_table(user, offset);
        if (!converted && offset == 0) note_product(user);
      }
    }
  }

  void note_table(const jit::Node* user, std::size_t offset) {
    std::int64_t rows = 0;
    if (offset == 1 && is_among(user, {aten::embedding, aten::embedding_bag})) {
      rows = rows_of(user->input(0));
    } else if (offset == 0 && user->kind() == aten::one_hot) {
      rows = jit::constant_as<std::int64_t>(user->input(1)).value_or(0);
    }
    if (rows > 0) found_.limit = found_.limit > 0 ? std::min(found_.limit, rows) : rows;
  }

  void note_product(const jit::Node* user) {
    if (is_among(user, {aten::linear, aten::matmul, aten::conv1d, aten::conv2d, aten::conv3d,
                        aten::_convolution})) {
      const c10::IValue weight = known_value(user->input(1));
      if (weight.isTensor()) found_.dtype = weight.toTensor().scalar_type();
    }
  }

  std::int64_t rows_of(const jit::Value* table) const {
    const c10::IValue weight = known_value(table);
    return weight.isTensor() && weight.toTensor().dim() > 0 ? weight.toTensor().size(0) : 0;
  }

  /// None unless it is a constant or an attribute.
  c10::IValue known_value(const jit::Value* value) const {
    const jit::Node* node = value->node();
    if (value == value->owningGraph()->inputs()[0]) return module_._ivalue();
    if (node->kind() != c10::prim::GetAttr) return jit::toIValue(value).value_or(c10::IValue());
    const c10::IValue owner = known_value(node->input());
    return owner.isObject() ? owner.toObjectRef().getAttr(node->s(c10::attr::name)) : c10::IValue();
  }

  const jit::Module& module_;
  std::set<const jit::Value*> seen_;
  ArgumentUse found_;
};

}  // namespace

std::vector<ArgumentUse> find_argument_uses(const jit::Module& module) {
  const std::shared_ptr<jit::Graph> graph = module.get_method("forward").graph()->copy();
  jit::Inline(*graph);
  std::vector<ArgumentUse> uses;
  for (const jit::Value* argument : graph->inputs().slice(1)) {
    uses.push_back(Follower(module).use_of(argument));
  }
  return uses;
}

}  // namespace shardprof

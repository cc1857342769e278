#include "worker/split/writers.hpp"

#include <algorithm>
#include <unordered_set>

#include "worker/split/fold.hpp"

namespace shardprof {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;
using ConstValues = std::vector<const jit::Value*>;

/// What may alias a value after this use; nothing if the use may change it or let it escape.
std::optional<ConstValues> aliases_after(const jit::Use& use) {
  const jit::Node* node = use.user;
  if (node->kind() == prim::Return) node = node->owningBlock()->owningNode();
  if (node == nullptr) return ConstValues{};
  ConstValues aliases(node->outputs().begin(), node->outputs().end());
  switch (node->kind()) {
    case prim::Loop:
      aliases.insert(aliases.end(), node->blocks()[0]->inputs().begin(),
                     node->blocks()[0]->inputs().end());
      return aliases;
    case prim::If:
    case prim::ListConstruct:
    case prim::ListUnpack:
    case prim::DictConstruct:
    case prim::TupleConstruct:
    case prim::TupleUnpack:
    case prim::TupleIndex:
    case prim::unchecked_cast:
      return aliases;
    default:
      break;
  }
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (schema == nullptr) return std::nullopt;
  if (use.offset >= schema->arguments().size()) return aliases;
  const c10::AliasInfo* alias = schema->arguments()[use.offset].alias_info();
  const bool container = !node->input(use.offset)->type()->cast<c10::TensorType>();
  if (schema->is_mutable() && (alias != nullptr || container)) return std::nullopt;
  // Built-in operators declare which of their results alias an argument.
  const bool fresh = std::ranges::none_of(schema->returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr || !result.type()->cast<c10::TensorType>();
  });
  return alias == nullptr && (fresh || !container) ? ConstValues{} : aliases;
}

}  // namespace

bool reaches_a_write(const jit::Value* value) {
  std::unordered_set<const jit::Value*> seen = {value};
  for (ConstValues pending = {value}; !pending.empty();) {
    const jit::Value* next = pending.back();
    pending.pop_back();
    for (const jit::Use& use : next->uses()) {
      const std::optional<ConstValues> aliases = aliases_after(use);
      if (!aliases) return true;
      for (const jit::Value* alias : *aliases) {
        if (!is_plain(*alias->type()) && seen.insert(alias).second) pending.push_back(alias);
      }
    }
  }
  return false;
}

}  // namespace shardprof

#include "worker/runtimes/torchscript/script/flat_model.hpp"

#include <algorithm>
#include <map>
#include <torch/csrc/jit/ir/alias_analysis.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <unordered_set>

#include "common/manifest.hpp"
#include "common/tensors.hpp"
#include "common/text.hpp"
#include "worker/runtimes/torchscript/script/fold.hpp"
#include "worker/runtimes/torchscript/script/inliner.hpp"
#include "worker/runtimes/torchscript/script/script_file.hpp"

namespace shardprof {
namespace {

// Weights that are different views of the same memory, such as a matrix and its transpose.

/// A weight, and the elements of its storage from the first that it reads to the last.
struct View {
  jit::Value* value = nullptr;
  at::Tensor tensor;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && tensor.has_storage() &&
         !tensor.is_quantized() && !tensor.is_nested() && !tensor.is_conj() && !tensor.is_neg() &&
         tensor.numel() > 0;
}

View view_of(jit::Value* value, const at::Tensor& tensor) {
  View view{value, tensor, tensor.storage_offset(), tensor.storage_offset() + 1};
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    view.end += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return view;
}

/// The weights that the graph uses and never changes, by storage, in the graph's order.
std::vector<std::vector<View>> views_by_storage(const Inlined& inlined, const Mutations& mutated) {
  std::vector<std::vector<View>> groups;
  std::map<std::pair<Identity, at::ScalarType>, std::size_t> index;
  for (jit::Node* node : inlined.graph->nodes()) {
    const auto found = inlined.attributes.find(node);
    if (found == inlined.attributes.end() || node->kind() != c10::prim::GetAttr) continue;
    const auto& [path, value] = found->second;
    if (!value.isTensor() || !is_plain_memory(value.toTensor()) || !node->hasUses() ||
        mutated.assigned.contains(path) || mutated.written.contains(contents_of(value))) {
      continue;
    }
    const auto [entry, is_new] =
        index.try_emplace({contents_of(value), value.toTensor().scalar_type()}, groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].push_back(view_of(node->output(), value.toTensor()));
  }
  return groups;
}

/// One of the views if it covers the rest, so that it keeps its name; otherwise a new buffer.
View base_of(const std::vector<View>& views, std::int64_t end, jit::Module& module,
             Inlined& inlined) {
  const std::int64_t begin = views.front().begin;
  const auto covering = std::ranges::find_if(views, [&](const View& view) {
    return view.begin == begin && view.end == end && view.tensor.is_non_overlapping_and_dense();
  });
  if (covering != views.end()) return *covering;
  const at::Tensor all = views.front().tensor.detach().as_strided({end - begin}, {1}, begin);
  const std::string name = add_made_up_buffer(module, all);
  jit::Value* value = inlined.graph->insertGetAttr(inlined.graph->inputs().front(), name);
  inlined.attributes.emplace(value->node(), Attribute{name, all});
  return {value, all, begin, end};
}

/// Offsets are relative to the base, which a layer may hold at another place in another storage.
jit::Value* rebuild(const View& view, const View& base, jit::Graph& graph) {
  const auto strided = [&](jit::Value* source, const Shape& sizes, const Shape& strides) {
    return graph.insert(c10::aten::as_strided, {source, c10::IValue(sizes), c10::IValue(strides)});
  };
  jit::Value* source = base.value;
  if (view.begin > base.begin) {
    source = graph.insert(c10::aten::narrow, {strided(source, {base.end - base.begin}, {1}), 0,
                                              view.begin - base.begin, view.end - view.begin});
  }
  return strided(source, view.tensor.sizes().vec(), view.tensor.strides().vec());
}

/// Makes the graph read one tensor for each set of weights that overlap, and rebuild the others
/// from it. Layers that use any of them then hold the same attribute, which a shard loads once.
void rebuild_tied_views(jit::Module module, const Mutations& mutated, Inlined& inlined) {
  const jit::WithInsertPoint after_reads(inlined.prologue_end);
  for (std::vector<View>& views : views_by_storage(inlined, mutated)) {
    std::ranges::stable_sort(views, {}, &View::begin);
    for (auto next = views.begin(); next != views.end();) {
      std::vector<View> overlapping = {*next};
      std::int64_t end = next->end;
      for (++next; next != views.end() && next->begin < end; ++next) {
        overlapping.push_back(*next);
        end = std::max(end, next->end);
      }
      if (overlapping.size() == 1) continue;
      const View base = base_of(overlapping, end, module, inlined);
      for (const View& view : overlapping) {
        if (view.value == base.value) continue;
        view.value->replaceAllUsesWith(rebuild(view, base, *inlined.graph));
      }
    }
  }
}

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

/// Whether the value, a view of it or a container that holds it can reach a change in place.
///
/// LibTorch's alias analysis takes a tensor that enters any list to be changed by a write to any
/// other that does. That would make weights look like state, which no cut may separate.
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

/// A norm in training mode updates them, which its schema does not declare.
bool is_updated_statistic(const jit::Use& use) {
  const c10::FunctionSchema* schema = use.user->maybeSchema();
  if (schema == nullptr || use.offset >= schema->arguments().size() ||
      !schema->arguments()[use.offset].name().starts_with("running_")) {
    return false;
  }
  return std::ranges::any_of(std::array{"training", "use_input_stats"}, [&](const char* name) {
    const std::optional<int> index = schema->argumentIndexWithName(name);
    return index && jit::constant_as<bool>(use.user->input(*index)).value_or(false);
  });
}

void add_mutations(const Inlined& inlined, Mutations& mutations) {
  // Unless it is told that the module is frozen, AliasDb takes any weight to alias any input.
  const jit::AliasDb aliases(inlined.graph, /*isFrozen=*/true);
  for (const auto& [node, attribute] : inlined.attributes) {
    const Identity contents = contents_of(attribute.value);
    if (node->kind() == c10::prim::SetAttr) {
      mutations.assigned.insert(attribute.path);
    } else if (contents != nullptr && aliases.hasWriters(node->output()) &&
               (!attribute.value.isTensor() || reaches_a_write(node->output()))) {
      mutations.written.insert(contents);
    }
    if (node->kind() == prim::GetAttr && contents != nullptr &&
        std::ranges::any_of(node->output()->uses(), is_updated_statistic)) {
      mutations.written.insert(contents);
    }
  }
  for (const auto& [list, identity] : inlined.constant_lists) {
    if (aliases.hasWriters(list)) mutations.written.insert(identity);
  }
}

/// Removes dead code, and returns the calls as spans of the nodes that are left.
std::vector<Call> prune(const Inlined& inlined) {
  const auto nodes = inlined.graph->nodes();
  const std::vector<const jit::Node*> all(nodes.begin(), nodes.end());
  jit::EliminateDeadCode(inlined.graph);

  std::unordered_map<const jit::Node*, std::size_t> left_through;
  auto next = inlined.graph->nodes().begin();
  std::size_t left = 0;
  for (const jit::Node* node : all) {
    if (node == *next) {
      ++next;
      ++left;
    }
    left_through[node] = left;
  }
  std::vector<Call> calls;
  for (const InlinedCall& inlined_call : inlined.calls) {
    Call& call = calls.emplace_back(inlined_call.call);
    call.span = {left_through.at(inlined_call.before), left_through.at(inlined_call.last)};
  }
  return calls;
}

std::vector<MutatedAttribute> find_accesses(const Inlined& inlined, const Mutations& mutations) {
  std::vector<MutatedAttribute> mutated;
  // Attributes that view one storage change together, so they count as one.
  std::map<std::pair<std::string, Identity>, std::size_t> index;
  for_each_node(inlined.graph->block(), [&](jit::Node* node) {
    const auto found = inlined.attributes.find(node);
    if (found == inlined.attributes.end()) return;
    const auto& [path, value] = found->second;
    const bool assigned = mutations.assigned.contains(path);
    if (!assigned && !mutations.written.contains(contents_of(value))) return;
    const auto [entry, is_new] =
        index.try_emplace({assigned ? path : "", contents_of(value)}, mutated.size());
    if (is_new) mutated.push_back({.path = path, .value = value, .assigned = assigned});
    mutated[entry->second].accesses.push_back(node);
  });
  return mutated;
}

}  // namespace

FlatModel flatten(const jit::Module& module, bool trains) {
  set_mode(module, trains);
  // Starting from "nothing changes" keeps the writes in branches that never run, such as those for
  // training, from counting. A pass that finds no new write has assumed nothing false.
  Mutations mutations;
  while (true) {
    const Mutations assumed = mutations;
    Inlined inlined = inline_forward(module, assumed);
    add_mutations(inlined, mutations);
    if (mutations != assumed) continue;
    rebuild_tied_views(module, mutations, inlined);
    std::vector<Call> calls = prune(inlined);
    std::vector<MutatedAttribute> mutated = find_accesses(inlined, mutations);
    return {module,
            inlined.graph,
            std::move(calls),
            std::move(mutated),
            std::move(inlined.attributes),
            std::move(inlined.owners)};
  }
}

std::string add_made_up_buffer(jit::Module& module, const at::Tensor& tensor) {
  // Few numbers from here on are taken, even in a frozen model with thousands of constants.
  std::size_t number = module.type()->numAttributes();
  while (module.hasattr(c10::str(made_up_prefix, number))) ++number;
  const std::string name = c10::str(made_up_prefix, number);
  module.register_buffer(name, tensor);
  return name;
}

bool is_made_up(const std::string& path) { return path.starts_with(made_up_prefix); }

std::string true_name(const std::string& path) {
  return join(split(path, '.'), ".",
              [](const std::string& name) { return name.substr(0, name.find('@')); });
}

std::string list_owners(const FlatModel& model, const std::vector<jit::Node*>& nodes) {
  std::string text;
  const auto add = [&](const jit::Node* node) {
    if (node->kind().is_prim()) return;
    const auto owner = model.owners.find(node);
    text += c10::str(node->kind().toQualString(), " ",
                     owner != model.owners.end() ? true_name(owner->second) : "", "\n");
  };
  for (jit::Node* node : nodes) {
    add(node);
    for (jit::Block* block : node->blocks()) for_each_node(block, add);
  }
  return text;
}

void restore_owners(FlatModel& layer, const std::string& listed) {
  std::map<std::string, std::vector<std::string>> owners;
  for (const std::string& line : split(listed, '\n')) {
    const std::size_t space = line.find(' ');
    if (space != std::string::npos) owners[line.substr(0, space)].push_back(line.substr(space + 1));
  }
  std::map<std::string, std::vector<const jit::Node*>> nodes;
  for_each_node(layer.graph->block(),
                [&](const jit::Node* node) { nodes[node->kind().toQualString()].push_back(node); });
  layer.owners.clear();
  for (const auto& [kind, of_kind] : nodes) {
    if (owners[kind].size() != of_kind.size()) continue;
    for (std::size_t i = 0; i < of_kind.size(); ++i) layer.owners[of_kind[i]] = owners[kind][i];
  }
}

}  // namespace shardprof

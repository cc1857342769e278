#include "worker/split/flat_model.hpp"

#include <torch/csrc/jit/ir/alias_analysis.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>

#include <map>

#include "common/manifest.hpp"
#include "common/text.hpp"
#include "worker/graph_walk.hpp"
#include "worker/script_file.hpp"
#include "worker/split/tied_views.hpp"
#include "worker/split/writers.hpp"

namespace shardprof {
namespace {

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

FlatModel flatten(const jit::Module& module) {
  set_eval_mode(module);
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

}  // namespace shardprof

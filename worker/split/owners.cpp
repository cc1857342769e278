#include "worker/split/owners.hpp"

#include <map>

#include "common/text.hpp"
#include "worker/graph_walk.hpp"

namespace shardprof {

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

#include "orchestrator/profile/input_chain.hpp"

#include <algorithm>

namespace shardprof {

int InputChain::entry_for(int layer) const {
  return has(layer) || !stand_ins_.contains(layer - 1) ? layer : stand_ins_.at(layer - 1) + 1;
}

std::vector<int> InputChain::feeders(int layer) const {
  std::vector<int> layers;
  for (int entry = entry_for(layer); !has(entry); entry = entry_for(entry - 1)) {
    if (entry <= 1) throw Error("nothing gives layer " + std::to_string(layer) + " its input");
    layers.push_back(entry - 1);
  }
  std::ranges::reverse(layers);
  return layers;
}

SharedBundle InputChain::make(int layer,
                              const std::function<SharedBundle(int, const Bundle&)>& run) {
  const std::vector<int> layers = feeders(layer);
  if (std::ranges::any_of(layers, [&](int feeder) { return failed_.contains(feeder); }))
    return nullptr;
  for (const int feeder : layers) {
    SharedBundle outputs = run(feeder, *bundles_.at(entry_for(feeder)));
    if (!outputs) return nullptr;
    put(feeder + 1, std::move(outputs));
    if (feeder != layers.front()) bundles_.erase(entry_for(feeder));
  }
  return bundles_.at(entry_for(layer));
}

void InputChain::keep_for(const std::vector<int>& layers) {
  std::set<int> needed;
  for (const int layer : layers) {
    const std::vector<int> before = feeders(layer);
    needed.insert(entry_for(before.empty() ? layer : before.front()));
  }
  std::erase_if(bundles_, [&](const auto& entry) { return !needed.contains(entry.first); });
}

std::uint64_t InputChain::bytes() const {
  std::uint64_t bytes = 0;
  for (const auto& [layer, bundle] : bundles_) bytes += bundle->segment.size();
  return bytes;
}

SharedBundle outputs_of(int layer, const Workload& workload, const Bundle& inputs,
                        Executor& executor) {
  return executor.start({layer, layer}, {workload}, inputs)->pass({.publish = true}).published;
}

}  // namespace shardprof

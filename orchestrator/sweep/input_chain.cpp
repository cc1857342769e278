#include "orchestrator/sweep/input_chain.hpp"

namespace shardprof {

SharedBundle InputChain::make(int layer,
                              const std::function<SharedBundle(int, const Bundle&)>& run) {
  const int first = nearest(layer);
  const auto obstacle = failed_.lower_bound(first);
  if (obstacle != failed_.end() && *obstacle < layer) return nullptr;
  for (int feeder = first; feeder < layer; ++feeder) {
    put(feeder + 1, run(feeder, *bundles_.at(feeder)));
    if (feeder > first) bundles_.erase(feeder);
  }
  return bundles_.at(layer);
}

void InputChain::keep_for(const std::vector<int>& layers) {
  std::set<int> needed;
  for (const int layer : layers) needed.insert(nearest(layer));
  std::erase_if(bundles_, [&](const auto& entry) { return !needed.contains(entry.first); });
}

std::uint64_t InputChain::bytes() const {
  std::uint64_t bytes = 0;
  for (const auto& [layer, bundle] : bundles_) bytes += bundle->segment.size();
  return bytes;
}

}  // namespace shardprof

#include "orchestrator/compare/comparison.hpp"

#include <cmath>
#include <set>

#include "orchestrator/compare/run_noise.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

/// Loading one shard twice differs by a few pages.
Change memory_change(double before, double after) {
  constexpr double noise_share = 0.01;
  constexpr double noise_bytes = 200'000;
  const double noise = std::max(noise_share * before, noise_bytes);
  return {before, after, before > 0 ? noise / before : 0, std::abs(after - before) > noise};
}

/// The layer of `before` for each of `after` that has one.
std::map<int, int> match_layers(const Results& before, const Results& after) {
  std::multimap<std::string, int> unmatched;
  for (const auto& [range, row] : before.layer_rows) unmatched.emplace(row.name, range.first);
  std::map<int, int> matches;
  for (const auto& [range, row] : after.layer_rows) {
    if (before.layers == after.layers) {
      if (before.layer_row(range.first) != nullptr) matches[range.first] = range.first;
      continue;
    }
    // In models that are cut differently, a name says only where a layer starts.
    const auto found = unmatched.lower_bound(row.name);
    if (row.name.empty() || found == unmatched.end() || found->first != row.name ||
        before.layer_row(found->second)->shape_out != row.shape_out) {
      continue;
    }
    matches[range.first] = found->second;
    unmatched.erase(found);
  }
  return matches;
}

bool is_whole(const Results& results) { return std::ssize(results.layer_rows) == results.layers; }

/// Of those layers alone, unless both sets are whole.
LayerSum total_of(const Results& results, const std::set<int>& matched, bool are_whole) {
  return are_whole ? sum_layers(results, {1, results.layers}) : sum_chosen_layers(results, matched);
}

std::vector<int> layers_outside(const Results& results, const std::set<int>& matched) {
  std::vector<int> layers;
  for (const auto& [range, row] : results.layer_rows) {
    if (!matched.contains(range.first)) layers.push_back(range.first);
  }
  return layers;
}

}  // namespace

Comparison compare_results(const Results& before, const Results& after) {
  std::vector<RowPair> pairs;
  std::set<int> earlier;
  std::set<int> later;
  for (const auto& [layer, other] : match_layers(before, after)) {
    pairs.emplace_back(before.layer_row(other), after.layer_row(layer));
    earlier.insert(other);
    later.insert(layer);
  }
  const std::vector<Conflict> differences = find_all_differences(before, after);
  const auto is_a_move = [](const Conflict& one) { return one.what == "model_path"; };
  const RunNoise noise(pairs, before.settings.find("model_hash") != nullptr &&
                                  std::ranges::all_of(differences, is_a_move));
  Comparison comparison{.drift = noise.drift(),
                        .only_before = layers_outside(before, earlier),
                        .only_after = layers_outside(after, later),
                        .has_same_layers = before.layers == after.layers,
                        .differences = differences};
  for (const int layer : later) {
    const RowPair& pair = pairs[comparison.layers.size()];
    const auto& [old, now] = pair;
    comparison.layers.push_back({layer, now->name.empty() ? old->name : now->name,
                                 noise.of_layer(pair),
                                 memory_change(old->memory_mb * 1e6, now->memory_mb * 1e6)});
  }
  const bool are_whole = is_whole(before) && is_whole(after);
  const LayerSum old = total_of(before, earlier, are_whole);
  const LayerSum now = total_of(after, later, are_whole);
  comparison.total_time_s = noise.of_total(old.time_s, now.time_s);
  comparison.total_memory_bytes =
      memory_change(static_cast<double>(old.memory_bytes), static_cast<double>(now.memory_bytes));
  return comparison;
}

}  // namespace shardprof

#include "orchestrator/results/row_warnings.hpp"

#include <fmt/format.h>

#include "orchestrator/base/units.hpp"
#include "orchestrator/results/curves.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

using ChosenRows = std::map<LayerRange, const Row*>;

/// By round: how slow the machine was for most of the rows that have so many samples. That moves no
/// cut. Empty if there are too few such rows to tell it from their own noise.
std::vector<double> common_variation(const ChosenRows& rows, std::size_t rounds) {
  constexpr std::size_t least_rows = 5;
  std::vector<std::vector<double>> by_round(rounds);
  for (const auto& [range, row] : rows) {
    const std::vector<double>& samples = row->samples.in_stage_s();
    if (samples.size() != rounds || row->in_stage_s() <= 0) continue;
    for (std::size_t i = 0; i < rounds; ++i) by_round[i].push_back(samples[i] / row->in_stage_s());
  }
  std::vector<double> variation;
  for (const std::vector<double>& round : by_round) {
    if (round.size() >= least_rows) variation.push_back(summarise(round).p50);
  }
  return variation;
}

/// Of the rows whose own noise could change a plan. Empty if there are none.
std::string describe_noise(const ChosenRows& rows, double model_s, bool has_fixed_count) {
  constexpr std::size_t most_named = 3;
  constexpr double usual_most_stages = 8;
  std::map<std::size_t, std::vector<double>> variation;
  std::vector<std::pair<double, LayerRange>> noisy;
  for (const auto& [range, row] : rows) {
    std::vector<double> samples = row->samples.in_stage_s();
    const auto [common, is_new] = variation.try_emplace(samples.size());
    if (is_new) common->second = common_variation(rows, samples.size());
    for (std::size_t i = 0; i < common->second.size(); ++i) {
      if (common->second[i] > 0) samples[i] /= common->second[i];
    }
    double margin = summarise(samples).margin();
    if (row->pool) margin = std::min(margin, row->margin());
    const double stage_s = std::max(row->in_stage_s(), model_s / usual_most_stages);
    if (margin * row->in_stage_s() > worrying_share * stage_s) noisy.emplace_back(margin, range);
  }
  if (noisy.empty()) return "";
  const std::string count = counted(std::ssize(noisy), "noisy row");
  std::ranges::sort(noisy, std::greater());
  noisy.resize(std::min(noisy.size(), most_named));
  const auto named = [](const auto& row) {
    return fmt::format("{} +/-{:.0f}%", to_string(row.second), 100 * row.first);
  };
  return fmt::format("{}, at worst {}; on a quieter machine or with {}, measure again with --force",
                     count, join(noisy, ", ", named),
                     has_fixed_count ? "a larger -i" : "a longer --max-time");
}

/// Tries the curves at the middle prompt and the middle context. Empty if they hold there.
std::string describe_poor_fit(const Results& results) {
  constexpr double most_error = 0.1;
  if (!results.generation) return "";
  const ModelCurves curves(results);
  const Generation& generation = *results.generation;
  // A curve in tiles needs every one of its prompts.
  const bool has_tiles = Curves::of({}, results).prompt_tile > 0;
  std::vector<std::string> misses;
  for (const Workload& workload : results.workloads()) {
    if (has_tiles && workload.kind == Workload::Kind::prefill) continue;
    const std::int64_t end =
        workload.kind == Workload::Kind::prefill ? generation.prompt : generation.context;
    if (workload.batch > 1 || 4 * workload.context < end || 4 * workload.context > 3 * end)
      continue;
    const double error = curves.error_without(workload);
    if (std::abs(error) <= most_error) continue;
    misses.push_back(fmt::format("the {} by {:+.0f}%", to_string(workload), 100 * error));
  }
  if (misses.empty()) return "";
  return "times between the measured lengths are unsure, as interpolating would miss " +
         join(misses, " and ") + "; profile at the -p and -n that you will plan for";
}

}  // namespace

std::vector<std::string> find_row_warnings(const Results& results,
                                           const std::set<LayerRange>& ranges,
                                           bool has_fixed_count) {
  ChosenRows chosen;
  for (const Rows* rows : {&results.layer_rows, &results.range_rows}) {
    for (const auto& [range, row] : *rows) {
      if (row.is_finished() && !row.same_as && ranges.contains(range)) chosen.emplace(range, &row);
    }
  }
  std::vector<std::string> warnings{
      describe_noise(chosen, sum_layers(results, {1, results.layers}).time_s, has_fixed_count),
      describe_poor_fit(results)};
  std::erase(warnings, "");
  for (const Drift& drift : find_drifts(results)) {
    if (drift.share() <= worrying_share) continue;
    warnings.push_back(fmt::format(
        "layer {}'s time drifted by {:.0f}% between groups of workers, so their rows "
        "compare less well; a larger --memory-budget or a smaller -b makes fewer groups",
        drift.reference_layer, 100 * drift.share()));
  }
  for (const auto& [range, row] : chosen) {
    if (!row->insight.leaks()) continue;
    warnings.push_back(fmt::format(
        "memory is leaking in {}: it grows by {} with every pass. --tensors lists what it keeps",
        to_string(range), format_bytes(row->insight.growth->bytes_per_pass)));
  }
  return warnings;
}

std::vector<std::string> all_warnings(const Results& results) {
  std::set<LayerRange> ranges;
  for (const Rows* rows : {&results.layer_rows, &results.range_rows}) {
    for (const auto& [range, row] : *rows) ranges.insert(range);
  }
  const bool has_fixed_count = parse_integer(results.settings.iterations.text()).has_value();
  std::vector<std::string> warnings = results.warnings;
  std::ranges::move(find_row_warnings(results, ranges, has_fixed_count),
                    std::back_inserter(warnings));
  return warnings;
}

}  // namespace shardprof

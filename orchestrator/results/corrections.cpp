#include "orchestrator/results/corrections.hpp"

#include <cmath>

#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

constexpr std::size_t least_periods = 3;

/// By the number of stages, and between batches as measured.
Line factors_at(const std::vector<Factor>& factors, const Workload& workload) {
  std::map<double, Line> by_stages;
  for (const Factor& one : factors) {
    if (one.phase == (workload.generates() ? phase_of(workload) : ""))
      by_stages[one.stages][static_cast<double>(one.batch)] = one.factor;
  }
  Line line;
  for (const auto& [stages, by_batch] : by_stages) {
    line[stages] =
        along(by_batch, std::min(static_cast<double>(workload.batch), by_batch.rbegin()->first));
  }
  return line;
}

/// Of a row or a point.
template <typename Measured>
void scale(Measured& one, double factor) {
  one.time_s *= factor;
  for (std::optional<double>* part :
       {&one.compute_s, &one.launch_s, &one.device_s, &one.experts_s}) {
    if (*part) **part *= factor;
  }
}

template <typename FactorAt>
void scale_row(Row& row, const Workload& main, const FactorAt& factor_at) {
  scale(row, factor_at(main));
  for (WorkloadPoint& point : row.points) scale(point, factor_at(point.workload()));
}

const Samples* samples_at(const Row& row, const Workload& workload) {
  const auto point = std::ranges::find(row.points, workload, &WorkloadPoint::workload);
  return point != row.points.end() ? &point->samples : &row.samples;
}

/// As `pass_variation_of`, for those rows.
std::vector<double> variation_of_sum(const std::vector<const Samples*>& rows) {
  std::size_t periods = profile_periods;
  for (const Samples* row : rows) periods = std::min(periods, row->total_s.size());
  if (periods < least_periods) return {1};
  std::vector<double> sums_s(periods);
  double medians_s = 0;
  for (const Samples* row : rows) {
    auto sum_s = sums_s.begin();
    for (const std::vector<double>& period : periods_of(row->total_s, periods))
      *sum_s++ += summarise(period).mean;
    medians_s += summarise(row->total_s).p50;
  }
  for (double& sum : sums_s) sum = medians_s > 0 ? sum / medians_s : 1;
  return sums_s;
}

/// Layers that were timed within passes of the whole model need no trial to show their outliers.
void add_outliers(Results& results) {
  std::vector<std::pair<Workload, double>> factors;
  for (const Workload& workload : results.workloads())
    factors.emplace_back(workload, summarise(pass_variation_of(results, workload)).p50);
  const auto factor_at = [&](const Workload& workload) {
    const auto found = std::ranges::find(factors, workload, &std::pair<Workload, double>::first);
    return found != factors.end() ? found->second : 1;
  };
  for (Rows* rows : {&results.layer_rows, &results.range_rows}) {
    for (auto& [range, row] : *rows) scale_row(row, factors.front().first, factor_at);
  }
}

/// The range's time over the sum of its layers'.
double ratio_to_layers(const Results& results, const LayerRange& range, const Workload& workload) {
  const Row& row = results.range_rows.at(range);
  if (!workload.generates()) return row.in_stage_s() / sum_layers(results, range).stage_s;
  StageTime sum;
  for (int layer = range.first; layer <= range.last; ++layer) {
    const PassCost cost = Curves::of(*results.layer_row(layer), results).at(workload);
    sum.add(cost.time_s, cost.queued);
  }
  return Curves::of(row, results).at(workload).time_s / sum.seconds();
}

/// A refined range was measured when the machine was perhaps faster or slower, and shows how well
/// its layers add up. Both hold for similar ranges too, which would otherwise win or lose by that.
void follow_refined_ranges(Results& results) {
  if (!results.is_refined()) return;
  const std::vector<Workload> workloads = results.workloads();
  const auto index_of = [&](const Workload& workload) {
    return std::ranges::find(workloads, workload) - workloads.begin();
  };
  std::map<LayerRange, std::vector<double>> refined;  // ratios, by workload
  std::map<LayerRange, std::vector<double>> others;
  for (const auto& [range, row] : results.range_rows) {
    if (!row.is_finished() || row.time_s == 0 || sum_layers(results, range).stage_s == 0) continue;
    for (const Workload& workload : workloads)
      (row.refined ? refined : others)[range].push_back(ratio_to_layers(results, range, workload));
  }
  if (refined.empty()) return;
  for (auto& [own, row] : results.layer_rows) {
    const auto change_at = [&](const Workload& workload) {
      if (index_of(workload) == std::ssize(workloads)) return 1.0;
      std::vector<double> all;
      std::vector<double> around;
      for (const auto& [range, ratio] : refined) {
        all.push_back(ratio[index_of(workload)]);
        if (range.first <= own.first && own.last <= range.last) around.push_back(all.back());
      }
      return summarise(around.empty() ? all : around).mean;
    };
    scale_row(row, workloads.front(), change_at);
    // The machine may well go back to its earlier speed.
    row.factors.push_back({.error = std::abs(std::log(change_at(workloads.front()))) / 2});
  }
  for (const auto& [range, ratio] : others) {
    Row row = results.range_rows.at(range);
    scale_row(row, workloads.front(), [&](const Workload& workload) {
      if (index_of(workload) == std::ssize(workloads)) return 1.0;
      return ratio[index_of(workload)] / ratio_to_layers(results, range, workload);
    });
    results.range_rows.at(range) = std::move(row);
  }
}

}  // namespace

Results as_in_stages(Results results) {
  if (results.under_llama_cpp()) add_outliers(results);
  const Workload main = results.workload();
  for (Rows* rows : {&results.layer_rows, &results.range_rows}) {
    for (auto& [range, row] : *rows) {
      scale_row(row, main, [&](const Workload& workload) {
        if (row.refined && !results.under_llama_cpp())
          return summarise(variation_of_sum({samples_at(row, workload)})).p50;
        return factors_at(row.factors, workload).emplace(1, 1).first->second;
      });
    }
  }
  follow_refined_ranges(results);
  return results;
}

Line sharing_at(const std::vector<Factor>& factors, const Workload& workload) {
  Line line = factors_at(factors, workload);
  line[1] = 1;
  return line.size() > 1 ? line : Line();
}

std::array<double, 2> errors_at(const std::vector<Factor>& factors, const Workload& workload) {
  std::array<double, 2> errors{};
  for (const Factor& one : factors) {
    const bool applies =
        one.phase.empty() || (workload.generates() && one.phase == phase_of(workload) &&
                              (one.batch == 1 || workload.batch > 1));
    double& error = errors[one.stages > 1 ? 1 : 0];
    if (applies) error = std::max(error, one.error);
  }
  return errors;
}

std::vector<double> variation_of(const Samples& samples) {
  const std::vector<double>& all = samples.in_stage_s();
  if (all.size() < least_periods) return {};
  const double median = summarise(all).p50;
  std::vector<double> variation = by_period(all, &Summary::p50);
  for (double& ratio : variation) ratio = median > 0 ? ratio / median : 1;
  return variation;
}

std::vector<double> variation_of(const Row& row) {
  for (const Factor& one : row.factors) {
    if (!one.samples_s.empty()) return variation_of(Samples{.total_s = one.samples_s});
  }
  return variation_of(row.samples);
}

std::vector<double> prefill_variation_of(const Row& row, const Results& results) {
  const Workload prompt = Workload::prefill(results.generation->prompt);
  const auto point = std::ranges::find(row.points, prompt, &WorkloadPoint::workload);
  return point != row.points.end() ? variation_of(point->samples) : std::vector<double>();
}

std::vector<double> pass_variation_of(const Results& results, const Workload& workload) {
  std::vector<const Samples*> rows;
  for (const auto& [range, row] : results.layer_rows) rows.push_back(samples_at(row, workload));
  return variation_of_sum(rows);
}

}  // namespace shardprof

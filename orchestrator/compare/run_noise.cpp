#include "orchestrator/compare/run_noise.hpp"

#include <cmath>
#include <limits>

#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

constexpr double least_noise = 0.08;
constexpr double least_drift = 0.04;
constexpr double largest_drift = 0.26;  // 30%
/// What waking a process can add, however short its layer.
constexpr double least_noise_s = 5e-6;
constexpr double deviations = 3.5;
constexpr std::size_t layers_for_drift = 3;
constexpr std::size_t layers_for_scatter = 8;
/// With fewer a row tells nothing of its noise, and is taken to be as noisy as PipeEdge's rows are.
constexpr std::size_t least_samples = 3;
constexpr double unknown_margin = 0.25;
constexpr double unknown_spread = 0.5;

double median(const std::vector<double>& values) { return summarise(values).p50; }

double log_ratio(double before_s, double after_s) {
  constexpr double instant_s = 1e-9;
  return std::log(std::max(after_s, instant_s)) - std::log(std::max(before_s, instant_s));
}

double log_ratio(const RowPair& pair) {
  return log_ratio(pair.first->in_stage_s(), pair.second->in_stage_s());
}

double margin_of(const RowPair& pair) {
  const auto of_row = [](const Row* row) {
    const std::vector<double>& samples = row->samples.in_stage_s();
    return samples.size() < least_samples ? unknown_margin : summarise(samples).margin();
  };
  return std::hypot(of_row(pair.first), of_row(pair.second));
}

/// From the fastest sample to the 90th percentile.
double spread_of(const Row* row) {
  const std::vector<double>& samples = row->samples.in_stage_s();
  const Summary summary = summarise(samples);
  if (samples.size() < least_samples || summary.p50 <= 0) return unknown_spread;
  return log_ratio(summary.min, summary.p90);
}

struct Crowd {
  double centre = 0;
  double deviation = 0;
};

/// The layers that have not changed, which may be under half: of the tightest groups, that nearest
/// to no change.
Crowd find_unchanged(std::vector<double> ratios) {
  constexpr double share = 0.4;
  constexpr double deviations_across = 0.8;  // of the tightest such share of a normal sample
  std::ranges::sort(ratios);
  const auto members = static_cast<std::size_t>(share * static_cast<double>(ratios.size()));
  const std::size_t reach = std::max<std::size_t>(members, 2) - 1;
  double tightest = std::numeric_limits<double>::infinity();
  for (std::size_t i = 0; i + reach < ratios.size(); ++i) {
    tightest = std::min(tightest, ratios[i + reach] - ratios[i]);
  }
  Crowd crowd{std::numeric_limits<double>::infinity(), tightest / deviations_across};
  for (std::size_t i = 0; i + reach < ratios.size(); ++i) {
    const double centre = (ratios[i] + ratios[i + reach]) / 2;
    const bool is_tight = ratios[i + reach] - ratios[i] <= tightest + least_noise / 2;
    if (is_tight && std::abs(centre) < std::abs(crowd.centre)) crowd.centre = centre;
  }
  const double near = std::max(deviations * crowd.deviation, least_noise);
  std::erase_if(ratios, [&](double ratio) { return std::abs(ratio - crowd.centre) > near; });
  crowd.centre = median(ratios);
  return crowd;
}

}  // namespace

RunNoise::RunNoise(const std::vector<RowPair>& pairs, bool is_rerun) {
  std::vector<double> ratios;
  std::vector<double> margins;
  std::vector<double> spreads;
  for (const RowPair& pair : pairs) {
    ratios.push_back(log_ratio(pair));
    margins.push_back(margin_of(pair));
    spreads.push_back(std::max(spread_of(pair.first), spread_of(pair.second)));
  }
  usual_margin_ = median(margins);
  // A machine whose speed wanders within a run does so between runs too.
  most_drift_ =
      std::min(least_drift + (pairs.empty() ? unknown_spread : median(spreads)) / 2, largest_drift);
  if (pairs.size() < layers_for_drift) return;
  const Crowd unchanged = find_unchanged(std::move(ratios));
  const double limit = is_rerun ? std::log(2.0) : most_drift_;
  drift_ = std::clamp(unchanged.centre, -limit, limit);
  if (pairs.size() >= layers_for_scatter) scatter_ = unchanged.deviation;
}

double RunNoise::drift() const { return std::expm1(drift_.value_or(0)); }

Change RunNoise::of_layer(const RowPair& pair) const {
  const double margin = margin_of(pair);
  double noise = std::max(least_noise, scatter_ ? margin : 1.5 * margin);
  if (scatter_) noise = std::max(noise, deviations * *scatter_);
  if (!drift_) noise = std::max(noise, most_drift_);
  Change change{pair.first->in_stage_s(), pair.second->in_stage_s(), std::expm1(noise)};
  const double ratio = log_ratio(pair);
  const double own = ratio - drift_.value_or(0);
  // A layer that merely stayed behind as the others moved has not changed.
  change.is_real = std::abs(own) > noise && own * ratio > 0 && std::abs(ratio) > least_noise / 2 &&
                   std::abs(change.after - change.before) > least_noise_s;
  return change;
}

Change RunNoise::of_total(double before_s, double after_s) const {
  const double noise = std::max(most_drift_, usual_margin_);
  return {before_s, after_s, std::expm1(noise),
          std::abs(log_ratio(before_s, after_s)) > noise &&
              std::abs(after_s - before_s) > least_noise_s};
}

}  // namespace shardprof

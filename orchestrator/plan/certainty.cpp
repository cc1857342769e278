#include "orchestrator/plan/certainty.hpp"

#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

/// Calls `visit` with each layer as the stages have it, and with its host's capacity.
template <typename Visit>
void for_each_layer(const Problem& problem, const Stages& stages, const Visit& visit) {
  for (const auto& [type, host, layers] : stages) {
    const Capacity& capacity = problem.types[type].capacity;
    for (int layer = layers.first; layer <= layers.last; ++layer)
      visit(capacity.layer(layer), capacity);
  }
}

/// The standard error that no period shows: of the trial's factors, and from groups of layers that
/// were measured at different times.
double other_error(const Problem& problem, const Stages& stages) {
  const bool shares = problem.is_one_machine && problem.most_at_once > 1 && stages.size() > 1;
  double error_s = 0;
  double time_s = 0;
  for_each_layer(problem, stages, [&](const LayerCost& layer, const Capacity& capacity) {
    const auto [alone, shared] = layer.errors;
    error_s += layer.time_s * std::hypot(capacity.drift / 2, alone, shares ? shared : 0);
    time_s += layer.time_s;
  });
  return error_s / time_s;
}

}  // namespace

std::size_t count_periods(const Problem& problem, const Stages& stages) {
  std::optional<std::size_t> periods;
  for_each_layer(problem, stages, [&](const LayerCost& layer, const Capacity& /*capacity*/) {
    if (layer.time_s > 0) periods = std::min(layer.variation.size(), periods.value_or(SIZE_MAX));
  });
  return periods.value_or(0);
}

double spread_of(std::size_t periods, const TimeIn& time_in) {
  std::vector<double> logs;
  logs.reserve(periods);
  for (std::size_t period = 0; period < periods; ++period)
    logs.push_back(std::log(time_in(period)));
  return summarise(logs).stddev;
}

std::optional<Interval> interval_of(const Problem& problem, const Stages& stages,
                                    const TimeIn& time_in) {
  const std::size_t periods = count_periods(problem, stages);
  if (periods < 2) return std::nullopt;
  // A run is one more period, and the prediction has the error of the periods' mean.
  const double spread =
      spread_of(periods, time_in) * std::sqrt(1 + 1 / static_cast<double>(periods));
  // Timing stops once it is this sure, which is soonest where the machine was briefly quiet.
  const double reach = std::exp(deviations_for(periods) *
                                std::hypot(spread, other_error(problem, stages), target_error));
  const double time_s = time_in({});
  if (!std::isfinite(time_s * reach)) return std::nullopt;
  return Interval{time_s / reach, time_s * reach};
}

}  // namespace shardprof

#include "orchestrator/results/insight.hpp"

#include <algorithm>

#include "orchestrator/results/statistics.hpp"

namespace shardprof {

std::optional<Growth> find_growth(const std::vector<HeldBytes>& held) {
  constexpr std::uint64_t compiling_passes = 2;
  constexpr std::size_t least_steps = 3;
  constexpr double least_bytes = 64;  // less than any tensor's header
  constexpr double steady_share = 0.8;
  std::vector<double> steps;
  for (std::size_t i = 1; i < held.size(); ++i) {
    const auto& [passes, bytes] = held[i - 1];
    if (passes < compiling_passes || held[i].passes <= passes) continue;
    steps.push_back((static_cast<double>(held[i].bytes) - static_cast<double>(bytes)) /
                    static_cast<double>(held[i].passes - passes));
  }
  if (steps.size() < least_steps) return std::nullopt;
  const auto growing =
      std::ranges::count_if(steps, [](double step) { return step >= least_bytes; });
  return Growth{std::max(0.0, summarise(steps).p50),
                static_cast<double>(growing) >= steady_share * static_cast<double>(steps.size())};
}

std::optional<double> Insight::gflops_per_s(double pass_s) const {
  if (!operators || pass_s <= 0) return std::nullopt;
  return static_cast<double>(operators->flops) / 1e9 / pass_s;
}

}  // namespace shardprof

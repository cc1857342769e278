#include "orchestrator/pipeline/run_length.hpp"

#include <cmath>

#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

constexpr double least_s = 5;
constexpr double most_s = 20;

/// It takes so many for a median to leave one out.
constexpr int least_samples = 3;

int count_rounds(const RunLength::Run& run, int timed, bool overlaps) {
  constexpr int most_rounds = 5;
  // Each round has to fill the pipeline again.
  constexpr int least_microbatches = 8;
  if (!run.has_baselines && !run.keeps_stages) return 1;
  const int least = !overlaps ? 1 : run.has_baselines ? 2 : least_microbatches;
  return std::clamp(timed / least, timed >= 3 * least_samples ? least_samples : 1, most_rounds);
}

bool is_settled(const Figures& measured) {
  return std::ranges::all_of(measured.at("samples"), [](const std::vector<double>& samples_s) {
    return std::ssize(samples_s) >= least_samples && summarise(samples_s).margin() <= target_margin;
  });
}

}  // namespace

RunLength::RunLength(const Run& run, const RunUnit& unit) {
  const double each_s = unit.seconds;
  timed_ = run.asked.value_or(
      static_cast<int>(std::clamp<double>(std::ceil(least_s / each_s), unit.least, unit.most)));
  least_rounds_ = count_rounds(run, timed_, unit.overlaps);
  // A shorter run has been cut off at the most that are ever timed. Stages that are not kept
  // would be loaded again for each round.
  const bool may_go_on = !run.asked && run.keeps_stages && timed_ * each_s >= least_s;
  const double times = may_go_on ? std::max(most_s / (timed_ * each_s), 1.0) : 1;
  most_rounds_ = static_cast<int>(least_rounds_ * times);
}

int RunLength::size_of(int round) const {
  return timed_ / least_rounds_ + (round % least_rounds_ < timed_ % least_rounds_ ? 1 : 0);
}

bool RunLength::is_enough(int rounds, const std::vector<Figures>& measured) const {
  return rounds >= most_rounds_ ||
         (rounds >= least_rounds_ && std::ranges::all_of(measured, is_settled));
}

}  // namespace shardprof

#include "orchestrator/pipeline/run_length.hpp"

#include <cmath>
#include <ranges>

#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

constexpr double least_s = 5;
constexpr double most_s = 20;

double seconds_of_one(const Figures& predicted, int tokens) {
  if (predicted.tokens) return predicted.tokens->ttft_s + predicted.tokens->tpot_s * (tokens - 1);
  return predicted.step_s.value_or(predicted.bottleneck_s);
}

int least_to_time(const Figures& predicted, double each_s) {
  const auto between = [&](double least, double most) {
    return static_cast<int>(std::clamp(std::ceil(least_s / each_s), least, most));
  };
  if (predicted.step_s) return between(3, 1000);
  // The first token comes once in each, so it takes three to have a median.
  return predicted.tokens ? between(each_s < most_s ? 3 : 1, 20) : between(10, 20'000);
}

/// For a median that leaves one out.
constexpr int least_samples = 3;

int count_blocks(const RunLength::Run& run, int timed, bool is_forward) {
  constexpr int most_blocks = 5;
  // Each block has to fill the pipeline again.
  constexpr int least_microbatches = 8;
  if (!run.has_rivals && !run.can_time_alone) return 1;
  const int least = !is_forward ? 1 : run.has_rivals ? 2 : least_microbatches;
  return std::clamp(timed / least, timed >= 3 * least_samples ? least_samples : 1, most_blocks);
}

bool is_settled(const Figures& measured) {
  return std::ranges::all_of(measured.samples_s | std::views::values, [](const auto& samples_s) {
    return std::ssize(samples_s) >= least_samples && summarise(samples_s).margin() <= target_margin;
  });
}

}  // namespace

RunLength::RunLength(const Run& run, const Figures& predicted) {
  const double each_s = seconds_of_one(predicted, run.tokens);
  timed_ = run.asked.value_or(least_to_time(predicted, each_s));
  least_blocks_ = count_blocks(run, timed_, !predicted.tokens && !predicted.step_s);
  // A shorter run has been cut off at the most that are ever timed. Stages that cannot be
  // timed alone would be loaded again for each block.
  const bool may_go_on = !run.asked && run.can_time_alone && timed_ * each_s >= least_s;
  const double times = may_go_on ? std::max(most_s / (timed_ * each_s), 1.0) : 1;
  most_blocks_ = static_cast<int>(least_blocks_ * times);
}

int RunLength::size_of(int block) const {
  return timed_ / least_blocks_ + (block % least_blocks_ < timed_ % least_blocks_ ? 1 : 0);
}

bool RunLength::is_enough(int blocks, const std::vector<Figures>& measured) const {
  return blocks >= most_blocks_ ||
         (blocks >= least_blocks_ && std::ranges::all_of(measured, is_settled));
}

}  // namespace shardprof

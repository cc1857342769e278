// When warm-up and timing have gone on long enough. These take numbers, and read no clock.
#pragma once

#include <optional>
#include <vector>

namespace shardprof {

/// However long the time limit, the stopping rule takes no more.
constexpr int most_samples = 1000;

/// What is left empty is decided by the passes.
struct StoppingRule {
  std::optional<int> warmup_passes;
  std::optional<int> iterations;
  std::optional<double> max_time_s;  // of a group's timed rounds
  int sample_cap = most_samples;
  // A further workload rests once it has so many samples, and they have taken so long.
  int long_samples = 5;
  double long_s = 7;

  /// Where a pass is of the whole model, a few samples span as much time as many of one layer.
  StoppingRule for_joint_passes() const {
    return {warmup_passes, iterations, max_time_s, sample_cap, 3, 2};
  }
};

/// Given the warm-up passes so far, and what the whole group's have taken.
bool is_warm(const std::vector<double>& passes_s, double spent_s, const StoppingRule& rule);

/// Whether that many samples are all that may be taken.
bool is_full(std::size_t samples, const StoppingRule& rule);

/// Whether the rounds may end for a job with these samples, when its group's have taken `spent_s`.
bool has_enough(const std::vector<double>& samples_s, double spent_s, const StoppingRule& rule);

/// Whether a further workload of a job may rest, when it alone has taken its group `spent_s`. Long
/// prompts would otherwise set the length of the sweep, though they are the steadiest passes.
bool has_taken_long(std::size_t samples, double spent_s, const StoppingRule& rule);

/// Whether a workload that only shapes a job's curves may rest, since its passes are so long that
/// each evens out short disturbances, and they agree.
bool is_long_and_steady(const std::vector<double>& samples_s, const StoppingRule& rule);

/// Whether it may rest sooner than `has_taken_long` says, since the same workload with the other
/// kind of attention is quicker by more than noise could explain.
bool is_far_behind(std::size_t samples, double spent_s, std::size_t other_samples, double other_s,
                   const StoppingRule& rule);

/// For estimates: the usual warm-up, and the samples of a job that runs to the time limit.
int expected_warmup_passes(const StoppingRule& rule);
int expected_samples(double round_s, const StoppingRule& rule);
/// Of so many rounds, those that a further workload takes part in, if it adds `round_s` to each.
int expected_further_samples(int rounds, double round_s, const StoppingRule& rule);

}  // namespace shardprof

// When warm-up and timing have gone on long enough. These take numbers, and read no clock.
#pragma once

#include <optional>
#include <vector>

namespace shardprof {

/// However long the time limit, the stopping rule takes no more.
constexpr int most_samples = 1000;
/// Each row gets so many of its own, whatever the time limit.
constexpr int least_samples = 5;
/// Fewer can agree by luck, and the rule looks after every round.
constexpr int least_to_converge = 10;

/// What is left empty is decided by the passes.
struct StoppingRule {
  std::optional<int> warmup_passes;
  std::optional<int> iterations;
  std::optional<double> max_time_s;  // of a group's timed rounds
  int sample_cap = most_samples;
  /// This is set where each pass is of the whole model. A few samples then span as much time as
  /// many of one layer, so a further workload rests once its passes have taken so long.
  std::optional<double> joint_rest_s;

  StoppingRule for_joint_passes() const {
    return {warmup_passes, iterations, max_time_s, sample_cap, 2};
  }
};

/// Given the warm-up passes so far, and what the whole group's have taken.
bool is_warm(const std::vector<double>& passes_s, double spent_s, const StoppingRule& rule);

/// The warm-up that a layer needs, if an equal one was warm after so many passes. The last of those
/// only showed that it had stopped getting faster. With 0, it is the least that any layer needs.
std::size_t warmup_passes_like(std::size_t passes_of_equal);

/// Whether that many samples are all that may be taken.
bool is_full(std::size_t samples, const StoppingRule& rule);

/// Whether a group's rounds must end, once each row has its least samples. In generation,
/// `conversation_s` is what one prompt and its answer take in the group's layers.
bool is_time_up(int rounds, double spent_s, std::optional<double> conversation_s,
                const StoppingRule& rule);

/// Whether a further workload of joint passes may rest, when it alone has taken `spent_s`. Long
/// prompts would otherwise set the length of the sweep, though they are the steadiest passes.
bool has_taken_long(std::size_t samples, double spent_s, const StoppingRule& rule);

/// Whether it may rest sooner than `has_taken_long` says, since the same workload with the other
/// kind of attention is quicker by more than noise could explain.
bool is_far_behind(std::size_t samples, double spent_s, std::size_t other_samples, double other_s,
                   const StoppingRule& rule);

/// For estimates: the usual warm-up, and the samples that a job with so many will end with.
int expected_warmup_passes(const StoppingRule& rule);
int expected_samples(std::size_t taken, double round_s, const StoppingRule& rule);

}  // namespace shardprof

#include "orchestrator/profile/stopping.hpp"

#include <algorithm>
#include <utility>

namespace shardprof {
namespace {

/// LibTorch profiles a module in its first pass, and optimises it in the second.
constexpr int slow_passes = 2;
constexpr int steady_passes = 2;
constexpr int most_warmup_passes = 20;
constexpr double steady_gain = 0.05;

constexpr int usual_rounds = 30;
constexpr double usual_time_s = 3;
constexpr std::size_t least_joint_samples = 3;

}  // namespace

bool is_warm(const std::vector<double>& passes_s, double spent_s, const StoppingRule& rule) {
  const std::ptrdiff_t count = std::ssize(passes_s);
  if (rule.warmup_passes) return count >= *rule.warmup_passes;
  if (count >= most_warmup_passes) return true;
  if (count >= slow_passes && rule.max_time_s && spent_s >= *rule.max_time_s) return true;
  if (count < slow_passes + steady_passes) return false;
  // Noise only adds time, so the best pass shows whether they are still getting faster.
  const auto latest = passes_s.end() - steady_passes;
  return *std::min_element(latest, passes_s.end()) >=
         (1 - steady_gain) * *std::min_element(passes_s.begin(), latest);
}

std::size_t warmup_passes_like(std::size_t passes_of_equal) {
  return std::max<std::size_t>(passes_of_equal, slow_passes + steady_passes) - steady_passes;
}

bool is_full(std::size_t samples, const StoppingRule& rule) {
  return std::cmp_greater_equal(samples,
                                rule.iterations.value_or(std::max(rule.sample_cap, least_samples)));
}

bool is_time_up(int rounds, double spent_s, std::optional<double> conversation_s,
                const StoppingRule& rule) {
  if (rule.max_time_s) return spent_s >= *rule.max_time_s;
  const bool is_long = conversation_s && !rule.joint_rest_s && spent_s >= *conversation_s;
  return spent_s >= usual_time_s && (rounds >= usual_rounds || is_long);
}

bool has_taken_long(std::size_t samples, double spent_s, const StoppingRule& rule) {
  return !rule.iterations && !rule.max_time_s && rule.joint_rest_s &&
         samples >= least_joint_samples && spent_s >= *rule.joint_rest_s;
}

bool is_far_behind(std::size_t samples, double spent_s, std::size_t other_samples, double other_s,
                   const StoppingRule& rule) {
  return samples > 0 && other_s > 0 && has_taken_long(least_joint_samples, spent_s, rule) &&
         spent_s * static_cast<double>(other_samples) > 2 * other_s * static_cast<double>(samples);
}

int expected_warmup_passes(const StoppingRule& rule) {
  return rule.warmup_passes.value_or(slow_passes + steady_passes);
}

int expected_samples(std::size_t taken, double round_s, const StoppingRule& rule) {
  if (rule.iterations) return *rule.iterations;
  const double in_time = rule.max_time_s.value_or(usual_time_s) / round_s;
  const int most = std::max(rule.max_time_s ? least_samples : usual_rounds,
                            static_cast<int>(std::min<double>(in_time, rule.sample_cap)));
  return std::cmp_less(taken, least_to_converge) ? std::min(most, least_to_converge) : most;
}

}  // namespace shardprof

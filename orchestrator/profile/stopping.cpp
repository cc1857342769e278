#include "orchestrator/profile/stopping.hpp"

#include <algorithm>
#include <utility>

#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

/// LibTorch profiles a module in its first pass, and optimises it in the second.
constexpr int slow_passes = 2;
constexpr int steady_passes = 2;
constexpr int most_warmup_passes = 20;
constexpr double steady_gain = 0.05;

constexpr int least_samples = 5;
/// Fewer can agree by luck, and the rule looks after every round.
constexpr int least_to_converge = 10;
constexpr int usual_rounds = 30;
constexpr double usual_time_s = 3;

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

bool is_full(std::size_t samples, const StoppingRule& rule) {
  return std::cmp_greater_equal(samples,
                                rule.iterations.value_or(std::max(rule.sample_cap, least_samples)));
}

bool has_enough(const std::vector<double>& samples_s, double spent_s, const StoppingRule& rule) {
  const std::ptrdiff_t count = std::ssize(samples_s);
  if (is_full(samples_s.size(), rule)) return true;
  if (rule.iterations || count < least_samples) return false;
  const bool time_is_up = rule.max_time_s ? spent_s >= *rule.max_time_s
                                          : count >= usual_rounds && spent_s >= usual_time_s;
  return time_is_up ||
         (count >= least_to_converge && summarise(samples_s).margin() <= target_margin);
}

bool has_taken_long(std::size_t samples, double spent_s, const StoppingRule& rule) {
  return !rule.iterations && !rule.max_time_s &&
         std::cmp_greater_equal(samples, rule.long_samples) && spent_s >= rule.long_s;
}

bool is_long_and_steady(const std::vector<double>& samples_s, const StoppingRule& rule) {
  constexpr double long_pass_s = 0.1;
  if (rule.iterations || rule.max_time_s || samples_s.size() < 2) return false;
  const auto [least, most] = std::ranges::minmax(samples_s);
  return least >= long_pass_s && most <= (1 + steady_gain) * least;
}

bool is_far_behind(std::size_t samples, double spent_s, std::size_t other_samples, double other_s,
                   const StoppingRule& rule) {
  return samples > 0 && other_s > 0 && has_taken_long(rule.long_samples, spent_s, rule) &&
         spent_s * static_cast<double>(other_samples) > 2 * other_s * static_cast<double>(samples);
}

int expected_warmup_passes(const StoppingRule& rule) {
  return rule.warmup_passes.value_or(slow_passes + steady_passes);
}

int expected_samples(double round_s, const StoppingRule& rule) {
  if (rule.iterations) return *rule.iterations;
  const double in_time = rule.max_time_s.value_or(usual_time_s) / round_s;
  return std::max(rule.max_time_s ? least_samples : usual_rounds,
                  static_cast<int>(std::min<double>(in_time, rule.sample_cap)));
}

int expected_further_samples(int rounds, double round_s, const StoppingRule& rule) {
  if (rule.iterations || rule.max_time_s) return rounds;
  return std::max(rule.long_samples,
                  static_cast<int>(std::min<double>(rounds, rule.long_s / round_s)));
}

}  // namespace shardprof

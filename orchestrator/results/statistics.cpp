#include "orchestrator/results/statistics.hpp"

#include <algorithm>
#include <boost/math/distributions/students_t.hpp>
#include <cmath>

namespace shardprof {
namespace {

double percentile(const std::vector<double>& sorted, double fraction) {
  const double place = fraction * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<std::size_t>(place);
  const std::size_t above = std::min(below + 1, sorted.size() - 1);
  return std::lerp(sorted[below], sorted[above], place - std::floor(place));
}

/// The number of samples below the true median is binomial.
MedianInterval median_interval(const std::vector<double>& sorted) {
  constexpr double most_per_side = 0.025;
  const auto count = static_cast<double>(sorted.size());
  double log_chance = count * std::log(0.5);  // that exactly `skipped` are below it
  double missed = std::exp(log_chance);
  std::size_t skipped = 0;
  for (;; ++skipped) {
    const auto next = static_cast<double>(skipped + 1);
    log_chance += std::log((count - next + 1) / next);
    if (missed + std::exp(log_chance) > most_per_side) break;
    missed += std::exp(log_chance);
  }
  constexpr double digits = 1e4;
  return {sorted[skipped], sorted[sorted.size() - 1 - skipped],
          std::round((1 - 2 * missed) * digits) / digits};
}

}  // namespace

Summary summarise(std::vector<double> samples) {
  if (samples.empty()) return {};
  std::ranges::sort(samples);
  // Welford's update and hypot: neither overflows, whatever a file holds.
  double mean = 0;
  double count = 0;
  for (const double sample : samples) mean += (sample - mean) / ++count;
  const double scale = std::sqrt(std::max(count - 1, 1.0));
  double stddev = 0;
  for (const double sample : samples) stddev = std::hypot(stddev, (sample - mean) / scale);
  return {.mean = mean,
          .stddev = stddev,
          .min = samples.front(),
          .max = samples.back(),
          .p50 = percentile(samples, 0.50),
          .p90 = percentile(samples, 0.90),
          .p95 = percentile(samples, 0.95),
          .p99 = percentile(samples, 0.99),
          .median = median_interval(samples)};
}

Estimate estimate_of(const std::vector<double>& samples) {
  // For normal samples: their deviation by their median distance, and a median's error by a mean's.
  constexpr double scale = 1.4826 * 1.2533;
  const double median = summarise(samples).p50;
  std::vector<double> distances = samples;
  for (double& one : distances) one = std::abs(one - median);
  return {median, scale * summarise(distances).p50 / std::sqrt(std::max(samples.size(), 1UL))};
}

std::vector<std::vector<double>> periods_of(const std::vector<double>& samples, std::size_t count) {
  std::vector<std::vector<double>> periods(count);
  for (std::size_t i = 0; i < samples.size(); ++i)
    periods[i * count / samples.size()].push_back(samples[i]);
  return periods;
}

std::vector<double> by_period(const std::vector<double>& samples, double Summary::* figure) {
  std::vector<double> figures;
  for (const std::vector<double>& period :
       periods_of(samples, std::min(samples.size(), profile_periods)))
    figures.push_back(summarise(period).*figure);
  return figures;
}

double deviations_for(std::size_t values) {
  return quantile(boost::math::students_t(static_cast<double>(values) - 1),
                  (1 + interval_level) / 2);
}

}  // namespace shardprof

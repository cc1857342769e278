#include "orchestrator/results/statistics.hpp"

#include <algorithm>
#include <cmath>

namespace shardprof {
namespace {

double percentile(const std::vector<double>& sorted, double fraction) {
  const double place = fraction * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<std::size_t>(place);
  const std::size_t above = std::min(below + 1, sorted.size() - 1);
  return std::lerp(sorted[below], sorted[above], place - std::floor(place));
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
          .p99 = percentile(samples, 0.99)};
}

}  // namespace shardprof

#pragma once

#include <vector>

namespace shardprof {

struct Summary {
  double mean = 0;
  double stddev = 0;  // of the sample, with n - 1; 0 for one value
  double min = 0;
  double max = 0;
  double p50 = 0;  // percentiles interpolate between neighbours, as NumPy's do
  double p90 = 0;
  double p95 = 0;
  double p99 = 0;
};

/// All zero if there are no samples.
Summary summarise(std::vector<double> samples);

}  // namespace shardprof

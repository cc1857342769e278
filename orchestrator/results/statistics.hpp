#pragma once

#include <vector>

namespace shardprof {

/// Two of the samples, which hold the true median between them with probability `level`, whatever
/// the distribution. From six samples on that is 95% or more; with fewer they are the extremes.
struct MedianInterval {
  double low = 0;
  double high = 0;
  double level = 0;
};

/// The margin to which a median is measured, as a share of it.
constexpr double target_margin = 0.02;
/// The standard error that goes with it.
constexpr double target_error = target_margin / 2;

struct Summary {
  double mean = 0;
  double stddev = 0;  // of the sample, with n - 1; 0 for one value
  double min = 0;
  double max = 0;
  double p50 = 0;  // percentiles interpolate between neighbours, as NumPy's do
  double p90 = 0;
  double p95 = 0;
  double p99 = 0;
  MedianInterval median;

  /// Half the interval's width, as a share of the median.
  double margin() const { return p50 > 0 ? (median.high - median.low) / 2 / p50 : 0; }
};

/// All zero if there are no samples.
Summary summarise(std::vector<double> samples);

/// A median, and its standard error by the scatter of the middle samples.
struct Estimate {
  double value = 0;
  double error = 0;
};

Estimate estimate_of(const std::vector<double>& samples);

/// So many runs of consecutive samples, of about equal length. There must be as many samples.
std::vector<std::vector<double>> periods_of(const std::vector<double>& samples, std::size_t count);

/// So that a period has several rounds, and lasts about as long as the machine keeps one speed.
constexpr std::size_t profile_periods = 8;

/// That figure of each of up to `profile_periods` periods. Only periods of rounds are independent,
/// and their median leaves out a stretch of other work.
std::vector<double> by_period(const std::vector<double>& samples, double Summary::* figure);

/// How often an interval around a time should hold it.
constexpr double interval_level = 0.9;

/// By how many of their standard deviations an interval at that level reaches to either side, when
/// the deviation is known from so many values.
double deviations_for(std::size_t values);

}  // namespace shardprof

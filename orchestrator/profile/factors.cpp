#include "orchestrator/profile/factors.hpp"

#include <cmath>
#include <numeric>

namespace shardprof {
namespace {

/// Two times that differ by more than this factor are not samples of the same thing.
constexpr double unlike = 1.25;

std::vector<double> sums_of(const std::vector<LayerTimes>& passes) {
  std::vector<double> sums;
  std::ranges::transform(passes, std::back_inserter(sums), sum_of);
  return sums;
}

/// With the outliers that every period has, and without the slow stretches that only a few have.
double usual_mean(const std::vector<double>& values) {
  return summarise(by_period(values, &Summary::mean)).p50;
}

Estimate overall_ratio(const Rounds& rounds) {
  std::vector<double> ratios;
  for (const auto& [first, second] : rounds) ratios.push_back(sum_of(second) / sum_of(first));
  return estimate_of(by_period(ratios, &Summary::p50));
}

Estimate usual_time(const std::vector<LayerTimes>& passes) {
  return estimate_of(by_period(sums_of(passes), &Summary::p50));
}

/// By layer, as far as the rounds show it beyond their noise: its own ratio over the overall one.
std::vector<double> shape_of(const Rounds& rounds) {
  std::vector<double> shape;
  for (std::size_t layer = 0; layer < rounds.at(0).first.size(); ++layer) {
    std::vector<double> beyond_overall;
    for (const auto& [first, second] : rounds)
      beyond_overall.push_back(second.at(layer) / first[layer] * sum_of(first) / sum_of(second));
    shape.push_back(estimate_of(beyond_overall).drawn_to(1));
  }
  return shape;
}

std::vector<double> times_of(std::size_t layer, const std::vector<LayerTimes>& passes) {
  std::vector<double> times_s;
  times_s.reserve(passes.size());
  for (const LayerTimes& pass : passes) times_s.push_back(pass.at(layer));
  return times_s;
}

/// Factors of that shape, which together put `overall` on those passes.
std::vector<Factor> by_layer(const std::vector<double>& shape, const Estimate& overall,
                             const std::vector<LayerTimes>& passes) {
  std::vector<Factor> factors;
  double before_s = 0;
  double after_s = 0;
  for (const double own : shape) {
    const double time_s = summarise(times_of(factors.size(), passes)).p50;
    before_s += time_s;
    after_s += time_s * own;
    factors.push_back({.factor = own, .error = overall.error});
  }
  for (Factor& one : factors) one.factor *= overall.value * before_s / after_s;
  return factors;
}

bool is_precise(const Estimate& figure) { return figure.error / figure.value <= target_error; }

}  // namespace

double sum_of(const LayerTimes& times) { return std::reduce(times.begin(), times.end()); }

bool is_known(const std::vector<LayerTimes>& passes) { return is_precise(usual_time(passes)); }

bool is_known(const Rounds& rounds) {
  return is_precise(overall_ratio(rounds)) && is_known(side_of<0>(rounds));
}

bool is_second_far_faster(const Rounds& rounds) {
  return overall_ratio(rounds).drawn_to(1) < 1 / unlike;
}

std::vector<Factor> factors_between(const Rounds& rounds) {
  const Estimate overall = overall_ratio(rounds);
  return by_layer(shape_of(rounds), {overall.drawn_to(1), overall.error}, side_of<0>(rounds));
}

Estimate sharing_after(const Estimate& in_turns, double at_once_s, std::array<double, 2> alone_s) {
  std::ranges::sort(alone_s);
  const double factor = in_turns.drawn_to(1);
  // Sharing less can take a slowdown away, but only a faster machine gains beyond that.
  const double later = std::max(at_once_s / std::clamp(at_once_s / factor, alone_s[0], alone_s[1]),
                                std::min(factor, 1.0));
  const double change = std::abs(std::log(later / factor));
  return change > std::log(unlike) ? Estimate{later, change / 2} : Estimate{factor, in_turns.error};
}

double waiting_factor(const std::vector<LayerTimes>& rounds, const std::vector<LayerRange>& parts,
                      std::size_t slack) {
  std::vector<double> slowest(rounds.size() - slack + 1);  // by run of rounds
  for (const LayerRange& part : parts) {
    std::vector<double> times_s(slowest.size());
    for (std::size_t run = 0; run < slowest.size(); ++run) {
      for (const LayerTimes& at_once : std::span(rounds).subspan(run, slack))
        times_s[run] += std::reduce(at_once.begin() + part.first - 1, at_once.begin() + part.last);
    }
    const double mean_s = usual_mean(times_s);
    for (std::size_t run = 0; run < slowest.size(); ++run)
      slowest[run] = std::max(slowest[run], times_s[run] / mean_s);
  }
  return usual_mean(slowest);
}

std::size_t slack_of(const Workload& workload, double passes) {
  if (workload.kind == Workload::Kind::decode) return 1;
  return static_cast<std::size_t>(std::ceil(queue_slots / std::max(passes, 1.0)));
}

OneStageTimes::OneStageTimes(LayerTimes rows_s, std::vector<double> variation)
    : rows_s_(std::move(rows_s)), corrections_(rows_s_.size()), variation_(std::move(variation)) {}

void OneStageTimes::correct_rows(const Rounds& turns) {
  corrections_ = factors_between(turns);
  add_passes(side_of<1>(turns));
}

void OneStageTimes::replace_rows(const std::vector<LayerTimes>& passes) {
  double medians_s = 0;
  for (std::size_t layer = 0; layer < rows_s_.size(); ++layer) {
    const std::vector<double> times_s = times_of(layer, passes);
    const double median_s = summarise(times_s).p50;
    medians_s += median_s;
    if (rows_s_[layer] > 0) corrections_[layer].factor = median_s / rows_s_[layer];
    corrections_[layer].samples_s = by_period(times_s, &Summary::p50);
  }
  variation_ = by_period(sums_of(passes), &Summary::mean);
  for (double& ratio : variation_) ratio /= medians_s;
}

void OneStageTimes::add_parts(const Rounds& turns) { add_passes(side_of<0>(turns)); }

std::vector<Factor> OneStageTimes::add_parts(const Rounds& turns,
                                             const std::vector<LayerTimes>& at_once) {
  const LayerTimes alone_s = corrected_s();
  // These count twice as much as the rows, and replace passes that began on an idle core.
  passes_s_ = by_period(sums_of(at_once), &Summary::mean, 2 * profile_periods);
  const Estimate sharing = sharing_after(
      overall_ratio(turns), summarise(passes_s_).p50,
      {sum_of(alone_s) * summarise(variation_).p50, usual_time(side_of<0>(turns)).value});
  for (double& seconds : passes_s_) seconds /= sharing.value;
  Rounds against_rows;
  for (const LayerTimes& pass : at_once) against_rows.emplace_back(alone_s, pass);
  // In turns one core has been idle for longer than the other, and later one may be disturbed.
  // So layers differ only as far as both agree.
  std::vector<double> shape = shape_of(turns);
  const std::vector<double> later = shape_of(against_rows);
  for (std::size_t layer = 0; layer < shape.size(); ++layer)
    shape[layer] = summarise({1, shape[layer], later[layer]}).p50;
  return by_layer(shape, sharing, {alone_s});
}

double OneStageTimes::change() const {
  const double rows_s = sum_of(corrected_s());
  std::vector<double> periods = variation_;
  for (const double seconds : passes_s_) periods.push_back(seconds / rows_s);
  return summarise(periods).p50;
}

std::vector<Factor> OneStageTimes::factors() const {
  const double share = static_cast<double>(variation_.size()) /
                       static_cast<double>(variation_.size() + passes_s_.size());
  const double rows_s = sum_of(corrected_s()) * summarise(variation_).p50;
  const double gap = passes_s_.empty() ? 0 : std::log(summarise(passes_s_).p50 / rows_s);
  const double overall = change();
  std::vector<Factor> found = corrections_;
  for (Factor& one : found) {
    one.factor *= overall;
    one.error = std::hypot(one.error * share, gap * std::sqrt(share * (1 - share)));
  }
  return found;
}

LayerTimes OneStageTimes::corrected_s() const {
  constexpr double instant_s = 1e-9;  // which can be divided by
  LayerTimes times;
  for (const Factor& one : corrections_)
    times.push_back(std::max(one.factor * rows_s_[times.size()], instant_s));
  return times;
}

void OneStageTimes::add_passes(const std::vector<LayerTimes>& passes) {
  std::ranges::copy(by_period(sums_of(passes), &Summary::mean), std::back_inserter(passes_s_));
}

}  // namespace shardprof

// From the passes that a trial has timed to the factors that it puts on the rows.
//
// Most are a ratio of two ways to run that take turns, so the machine's drift cancels.
#pragma once

#include <ranges>

#include "orchestrator/results/row.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {

/// By layer.
using LayerTimes = std::vector<double>;
/// Of two ways to run, which take turns.
using Rounds = std::vector<std::pair<LayerTimes, LayerTimes>>;

template <std::size_t Side>
std::vector<LayerTimes> side_of(const Rounds& rounds) {
  const auto passes = rounds | std::views::elements<Side>;
  return {passes.begin(), passes.end()};
}

double sum_of(const LayerTimes& times);

/// Whether more rounds would add little: to the passes' speed, or to the first way's and the ratio.
bool is_known(const std::vector<LayerTimes>& passes);
bool is_known(const Rounds& rounds);

/// Whether the second way is so much faster that the two are not samples of the same thing.
bool is_second_far_faster(const Rounds& rounds);

/// For each layer, the factor that the second way puts on the first. As much of it as noise could
/// explain is left out.
std::vector<Factor> factors_between(const Rounds& rounds);

/// The factor for working at once, from its estimate `in_turns` and a later run at once. A change
/// between the two is taken to be in the machine's speed, unless the parts' time alone would then
/// be far from both times at which it was seen. Then it was in what the cores share.
Estimate sharing_after(const Estimate& in_turns, double at_once_s, std::array<double, 2> alone_s);

/// How much slower equal stages usually are for waiting on whichever of them is slowest just then.
/// In each round the `parts` were at work at once. A stage can make up for a delay within `slack`
/// rounds, of which there must be as many.
double waiting_factor(const std::vector<LayerTimes>& rounds, const std::vector<LayerRange>& parts,
                      std::size_t slack);

/// That slack, if a round has so many passes. A queue evens out a few microbatches or prompts, but
/// a token has to wait for the one before it.
std::size_t slack_of(const Workload& workload, double passes);

/// The layers' times at one workload, in a stage that has the machine to itself. It begins with the
/// rows, and takes in what each part of a trial shows.
class OneStageTimes {
 public:
  /// With the `pass_variation_of` those rows.
  OneStageTimes(LayerTimes rows_s, std::vector<double> variation);

  /// From single layers in turns with the whole model.
  void correct_rows(const Rounds& turns);
  /// With passes of the whole model. Their samples then go with the factors.
  void replace_rows(const std::vector<LayerTimes>& passes);
  /// From parts that work one at a time, in turns with the same parts at once.
  void add_parts(const Rounds& turns);
  /// The same, where the parts have then run on `at_once`. Returns the factors for working at once.
  std::vector<Factor> add_parts(const Rounds& turns, const std::vector<LayerTimes>& at_once);

  /// The part of the factors that is due to outliers and to the machine's speed.
  double change() const;
  /// By layer, against the rows.
  std::vector<Factor> factors() const;

 private:
  LayerTimes corrected_s() const;
  void add_passes(const std::vector<LayerTimes>& passes);

  LayerTimes rows_s_;
  std::vector<Factor> corrections_;
  /// By period: the mean pass of the rows, or of what has replaced them, over the corrected rows.
  std::vector<double> variation_;
  /// By period: the mean of the trial's other passes, which show the machine's speed for longer.
  std::vector<double> passes_s_;
};

}  // namespace shardprof

// How much two runs of the same thing differ. docs/comparing.md has the rule.
//
// The samples of one run do not show that: a process has its own luck with memory and caches, and
// the whole machine drifts. But most layers do not change, so how their ratios scatter shows the
// first, and what they share shows the second. Ratios are in logarithms throughout.
#pragma once

#include "orchestrator/compare/comparison.hpp"

namespace shardprof {

using RowPair = std::pair<const Row*, const Row*>;

class RunNoise {
 public:
  /// In a rerun, of the same model with the same settings, far more is put down to the machine.
  RunNoise(const std::vector<RowPair>& pairs, bool is_rerun);

  double drift() const;
  Change of_layer(const RowPair& pair) const;
  Change of_total(double before_s, double after_s) const;

 private:
  double most_drift_ = 0;
  std::optional<double> drift_;
  std::optional<double> scatter_;
  double usual_margin_ = 0;
};

}  // namespace shardprof

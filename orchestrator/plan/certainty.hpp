// How sure a prediction is.
//
// A time is predicted again from each period of the profile's rounds. How those differ shows both
// the rows' scatter and the machine's drift. docs/accuracy.md has the method.
#pragma once

#include <functional>

#include "orchestrator/plan/cost_model.hpp"

namespace shardprof {

/// It should hold the time of a run as often as `interval_level` says.
struct Interval {
  double low = 0;
  double high = 0;
};

using TimeIn = std::function<double(Period)>;

/// Returns how many periods all the stages' layers have.
std::size_t count_periods(const Problem& problem, const Stages& stages);

/// Returns the standard deviation of a time's logarithm over the periods.
double spread_of(std::size_t periods, const TimeIn& time_in);

/// It is empty if the profile has too few samples.
std::optional<Interval> interval_of(const Problem& problem, const Stages& stages,
                                    const TimeIn& time_in);

}  // namespace shardprof

// A proof that no route exists, or failing that a guide to finding one.
//
// Give each kind of host a price, and each stage a fee, such that all the hosts and all the stages
// allowed cost 1 together. A route that has its hosts then costs at most 1. So if the cheapest
// route, with any number of each kind, costs more, there is none. This is the Lagrangian relaxation
// of the limits on hosts; whatever is overused is made dearer until that happens or time is up.
#pragma once

#include "orchestrator/plan/stage_table.hpp"

namespace shardprof {

/// With room for rounding.
constexpr double whole_budget = 1 + 1e-9;

/// Moves of one kind from one place to each of several neighbouring ones.
struct Fan {
  std::uint32_t kind = 0;
  std::uint32_t from = 0;
  std::uint32_t first_to = 0;
  std::uint32_t last_to = 0;
};

/// The moves in a form that is quick to walk over again and again.
struct Fans {
  Fans(const StageTable& table, const Moves& moves);

  std::vector<Fan> from_last_to_first;
  double walk_size = 0;  // about how many steps one walk takes
};

class HostPrices {
 public:
  explicit HostPrices(const StageTable& table);

  /// Of one stage on that kind.
  double of(std::size_t kind) const { return prices_[kind] + prices_.back(); }
  /// By place: the least that the rest of a route costs.
  std::vector<double> costs_to_goal(const Fans& fans) const;

  /// Makes the cheapest route as dear as it can. True if that proves that there is none.
  bool rule_out(const Fans& fans, std::size_t most_stages);
  /// Scales the prices so that the budget is 1 with that many stages.
  void allow(std::size_t most_stages);
  /// For a kind that a route has run out of. `allow` must follow.
  void make_dearer(std::size_t kind);

 private:
  std::vector<double> costs_to_goal(const Fans& fans, std::vector<Move>& first_moves) const;
  void raise_overused(const std::vector<Move>& first_moves, double step);

  const StageTable& table_;
  // By kind, then for stages of any kind:
  std::vector<double> supply_;
  std::vector<double> prices_;
};

}  // namespace shardprof

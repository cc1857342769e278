// Finds the plan with the least of a time that depends on all its stages, such as a token's
// latency.
//
// The search is exact within each of a few families of plans. One family has every plan on the
// quickest hosts, as many as a table has room for. If that leaves hosts out, two more have every
// plan that takes its hosts in the order of their speed, up or down. More memory, more bandwidth or
// another host only adds plans to those two, so it cannot make the best of them worse.
#pragma once

#include <array>
#include <functional>

#include "orchestrator/plan/search/planner.hpp"
#include "orchestrator/plan/search/stage_table.hpp"

namespace shardprof {

/// A time that a pipeline takes, where its slowest stage alone does not decide that.
struct Timing {
  /// In one round each stage and link does so many passes of each problem. The problems have the
  /// same hosts and cuts.
  std::vector<std::pair<const Problem*, int>> passes;
  /// It takes the latency of the first problem, and the longest round of a stage or link. It grows
  /// with each, and scales with both.
  std::function<double(double latency, double round)> combine;

  /// Simulates the passes.
  double seconds(const Stages& stages, Period period = {}) const;
};

// These are valid while the problem is.
Timing latency_of(const Problem& problem);
Timing bottleneck_of(const Problem& problem);

/// A second time that a plan must keep within.
struct TimeLimit {
  Timing timing;
  double most_s = unlimited;
};

/// The largest table for every choice of hosts. It grows as `exact_search_size` does.
constexpr double largest_timing_search = 4e8;

/// The stages fit in the memory that `problem` gives them. Of equally quick plans it takes that
/// with the fewest hosts, then the least latency, then the shortest round. Plans that take more
/// than `known_s` are not looked for. The plan's bound is one on the objective.
Plan find_quickest_plan(const Problem& problem, const Timing& objective,
                        const std::optional<TimeLimit>& limit = {}, double known_s = unlimited,
                        double largest_exact = largest_timing_search);

// The rest is for a caller that asks many questions about the same hosts, and keeps their tables.

/// Allows for each layer's time having been rounded to a tick.
inline Ticks ticks_at_most(double seconds) { return ticks(seconds) * (1 + 1e-6); }

/// The latency and the longest round of a stage, of a part of a route, or of all of one.
struct RouteTimes {
  Ticks latency = 0;
  Ticks round = 0;
};

/// The same as the passes of a `Timing`.
struct Measure {
  std::vector<std::pair<const PassTable*, int>> passes;
  bool counts_latency = true;  // Otherwise it is 0, and the search has fewer routes to tell apart.
};

/// Has an entry for each of a question's measures.
using Measured = std::array<RouteTimes, 3>;

/// Neither function may gain from a longer time.
struct RouteQuestion {
  const FitTable* fitting = nullptr;
  std::vector<Measure> measures;
  std::function<double(const Measured&)> objective;
  std::function<bool(const Measured&)> is_allowed = [](const Measured& /*times*/) { return true; };
  Measured least;  // It is known that no route has shorter times.
};

struct TimedRoute {
  Route route;
  double objective = unlimited;
};

class TimingSearch {
 public:
  /// The problem tells how quick each type of host is.
  TimingSearch(const Problem& problem, const HostKinds& hosts,
               double largest_exact = largest_timing_search);

  /// The families are searched in rounds, the cheaper first. A round is quicker if it is told the
  /// best that the earlier ones have found, for any question that competes.
  std::size_t rounds() const { return rounds_.size(); }
  /// Returns that round's best route with an objective of at most `known`, or an empty one.
  TimedRoute find(std::size_t round, const RouteQuestion& question, double known);
  /// Does the same over all rounds.
  TimedRoute find(const RouteQuestion& question, double known);

  bool covers_all_hosts() const { return rounds_.back().front().has_every_plan; }
  /// Returns the least objective among the routes for which it had no room since the last call.
  double take_left_out() { return std::exchange(left_out_, unlimited); }
  /// Returns a value of at most `known`, below which no route of any family has its objective.
  double lower_bound(const RouteQuestion& question, double known) const;
  /// No route has a smaller latency, whatever the number of hosts.
  Ticks least_latency(const PassTable& table) const;

  /// A family of plans is a graph whose nodes tell which hosts are left. Edges lead to later nodes.
  struct Family {
    struct Edge {
      std::optional<std::size_t> kind;  // The edge is a stage on that kind, or passes a host over.
      std::size_t next = 0;
    };
    std::vector<std::vector<Edge>> edges;
    bool is_ordered = false;
    bool has_every_plan = false;
  };

 private:
  const HostKinds& hosts_;
  std::vector<std::vector<Family>> rounds_;
  double left_out_ = unlimited;
};

}  // namespace shardprof

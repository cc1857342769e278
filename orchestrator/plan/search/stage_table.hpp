// A problem as a graph: its nodes are the allowed cuts, and a move from one to a later one is a
// stage.
//
// It holds what `StageModel` says of each, in a form that is quick to look up.
//
// A transfer takes as long as its slower end. So whether a stage stays within a time limit does not
// depend on its neighbours, and a plan is any route through the moves that do, if it has the hosts.
#pragma once

#include <boost/dynamic_bitset.hpp>
#include <cmath>
#include <vector>

#include "orchestrator/plan/cost_model.hpp"

namespace shardprof {

/// Whole picoseconds, so that sums in any order are equal where they should be.
using Ticks = double;
constexpr double ticks_per_s = 1e12;
constexpr Ticks any_time = std::numeric_limits<Ticks>::max();

inline Ticks ticks(double seconds) { return std::round(seconds * ticks_per_s); }

using CutSet = boost::dynamic_bitset<>;

/// Calls `visit` with each cut in the set, in order.
template <typename Visit>
void for_each_cut(const CutSet& cuts, const Visit& visit) {
  for (auto at = cuts.find_first(); at != CutSet::npos; at = cuts.find_next(at)) visit(at);
}

struct Move {
  std::size_t kind = 0;
  std::size_t from = 0;
  std::size_t to = 0;
};

using Route = std::vector<Move>;

/// Where the moves from one cut may end: anywhere up to a cut, and at some of those just after it.
/// So a table of them grows with the number of cuts, and not with its square.
struct Ends {
  std::size_t all_to = 0;
  CutSet beyond;  // from `all_to + 1` on

  std::size_t last() const { return all_to + beyond.size(); }
  bool has(std::size_t to) const {
    return to <= all_to || (to <= last() && beyond[to - all_to - 1]);
  }
  /// For the cut after `last`.
  void add(bool is_end) {
    if (is_end && beyond.empty()) {
      ++all_to;
    } else {
      beyond.push_back(is_end);
    }
  }
};

/// The moves that fit in memory and within a time limit: those of `ends` that end at a linked cut.
struct Moves {
  // By kind:
  std::vector<std::vector<Ends>> ends;  // then by the cut at which they start
  std::vector<CutSet> linked;           // where a transfer is within the limit
  std::size_t longest = 0;              // in cuts
  Ticks slowest = 0;                    // none is slower
  Ticks next = unlimited;               // no limit below this allows another

  bool has(const Move& move) const {
    return linked[move.kind][move.to] && ends[move.kind][move.from].has(move.to);
  }
  /// Adds the ends of that kind's moves from any of `starts`.
  void add_ends(std::size_t kind, const CutSet& starts, CutSet& reached) const;
};

/// The hosts and the cuts, as every search numbers them. Types of equal capacity are one kind.
class HostKinds {
 public:
  /// Two types must be equal in all the problems, which have the same hosts and cuts. It throws
  /// `Error` if there are too many kinds for the cuts.
  explicit HostKinds(const std::vector<const Problem*>& problems);

  std::size_t kinds() const { return hosts_.size(); }
  std::size_t hosts(std::size_t kind) const { return std::min(hosts_[kind].size(), most_stages_); }
  /// Returns the first type of that kind.
  std::size_t type_of(std::size_t kind) const { return hosts_[kind].front().type; }
  std::size_t kind_of(std::size_t type) const { return kinds_.at(type); }
  std::size_t most_stages() const { return most_stages_; }
  const std::vector<int>& cuts() const { return cuts_; }
  std::size_t cut_count() const { return cuts_.size(); }
  std::size_t goal() const { return cuts_.size() - 1; }

  /// Each kind's hosts are taken in the order given.
  Stages stages_of(const Route& route) const;

 private:
  std::vector<int> cuts_;
  std::size_t most_stages_;
  std::vector<std::vector<Stage>> hosts_;
  std::map<std::size_t, std::size_t> kinds_;
};

/// What one pass takes on one kind of host, between any two cuts.
class StageTimes {
 public:
  /// The host gets `more_bytes` of memory.
  StageTimes(const Problem& problem, const Capacity& capacity, const std::vector<int>& cuts,
             double more_bytes = 0);
  /// This takes the times as they are. `layers` has those from each cut to the next few, and the
  /// other two have what a stage adds by starting at each cut but the last, and by ending at each.
  StageTimes(std::vector<Ticks> copy_in, std::vector<std::vector<Ticks>> layers,
             std::vector<Ticks> copy_out)
      : copy_in_(std::move(copy_in)),
        copy_out_(std::move(copy_out)),
        link_(copy_out_.size()),
        overlapped_(std::move(layers)) {}

  /// Returns the last end for which a stage from that cut has a time. No longer one fits.
  std::size_t last_end(std::size_t from) const {
    return overlapped_.empty() ? link_.size() - 1 : from + overlapped_[from].size();
  }
  /// Whether `before_copy_out` never falls as a stage from that cut gets longer.
  bool grows(std::size_t from) const { return !measured_.contains(from); }
  Ticks before_copy_out(std::size_t from, std::size_t to) const;
  Ticks compute(std::size_t from, std::size_t to) const {
    return before_copy_out(from, to) + copy_out_[to];
  }
  Ticks longest_copy_out() const { return std::ranges::max(copy_out_); }
  // These are this host's ends of a transfer, which takes as long as its slower end.
  Ticks link(std::size_t cut) const { return link_[cut]; }
  Ticks return_link() const { return return_link_; }
  /// Returns about how many times it holds.
  std::size_t size() const;

 private:
  std::vector<Ticks> elapsed_{0};
  std::vector<Ticks> copy_in_;
  std::vector<Ticks> copy_out_{0};
  std::vector<Ticks> link_{0};
  Ticks return_link_ = 0;
  /// Where layers overlap, this has the time from each cut to each later one.
  std::vector<std::vector<Ticks>> overlapped_;
  std::map<std::size_t, std::map<std::size_t, Ticks>> measured_;
};

/// Has the times of one pass for each kind.
using PassTable = std::vector<StageTimes>;
PassTable pass_table(const Problem& problem, const HostKinds& hosts, double more_bytes = 0);

/// Has the ends of the stages that fit in memory, for each kind and each cut.
using FitTable = std::vector<std::vector<Ends>>;
FitTable fit_table(const Problem& problem, const HostKinds& hosts, double more_bytes = 0);

/// The tables for a search for the least bottleneck.
class StageTable : public HostKinds {
 public:
  /// Throws `Error` if the table would be past the limits. Every host gets `more_bytes` of memory.
  explicit StageTable(const Problem& problem, double more_bytes = 0);

  Ticks compute(const Move& move) const { return times_[move.kind].compute(move.from, move.to); }
  Ticks link(std::size_t kind, std::size_t cut) const { return times_[kind].link(cut); }
  Ticks bottleneck(const Route& route) const;
  Moves moves_within(Ticks limit) const;

 private:
  Ends ends_within(Ticks limit, std::size_t kind, std::size_t from, Ticks longest_copy_out,
                   Moves& moves) const;

  PassTable times_;
  FitTable fitting_;
};

}  // namespace shardprof

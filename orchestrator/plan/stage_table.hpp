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

/// Throws `Error` if so many kinds of host, of which so many are GPUs, are too many for the cuts.
void check_plan_size(std::size_t cuts, std::size_t kinds, std::size_t overlapping_kinds);

class StageTable {
 public:
  /// Throws `Error` if the table would be past the limits. Every host gets `more_bytes` of memory.
  explicit StageTable(const Problem& problem, double more_bytes = 0);

  /// Types of equal capacity are one kind.
  std::size_t kinds() const { return kinds_.size(); }
  std::size_t hosts(std::size_t kind) const;
  std::size_t most_stages() const { return most_stages_; }
  std::size_t cut_count() const { return cuts_.size(); }
  std::size_t goal() const { return cuts_.size() - 1; }

  Ticks compute(const Move& move) const;
  Ticks link(std::size_t kind, std::size_t cut) const { return kinds_[kind].link[cut]; }
  Ticks bottleneck(const Route& route) const;
  Moves moves_within(Ticks limit) const;

  /// Each kind's hosts are taken in the order given.
  Stages stages_of(const Route& route) const;

 private:
  struct Kind {
    std::vector<Stage> hosts;
    // By cut:
    std::vector<Ticks> elapsed;
    std::vector<Ticks> copy_in;
    std::vector<Ticks> copy_out;
    std::vector<Ticks> link;
    std::vector<Ends> fitting_ends;
    /// Where layers overlap, the time to each later cut that memory may allow; else empty.
    std::vector<std::vector<Ticks>> overlapped;
    std::map<std::size_t, std::map<std::size_t, Ticks>> measured;  // by a move's start and end
  };

  Kind kind_of(const Problem& problem, const Capacity& capacity, double more_bytes) const;
  void find_fitting_ends(const Problem& problem, const Capacity& capacity, double memory_bytes,
                         double largest_buffer_bytes, Kind& kind) const;
  Ends ends_within(Ticks limit, std::size_t kind, std::size_t from, Ticks longest_copy_out,
                   Moves& moves) const;
  /// Without the copies. It grows with `move.to`, unless a move from that cut was measured.
  Ticks of_layers(const Move& move) const;
  Ticks time(const Move& move) const;

  std::vector<int> cuts_;
  std::size_t most_stages_;
  std::vector<Kind> kinds_;
};

}  // namespace shardprof

#include <algorithm>
#include <cmath>

#include "orchestrator/plan/search/routes.hpp"

namespace shardprof {
namespace {

struct Reach {
  std::vector<CutSet> cuts;  // by selection, using all of its hosts
  std::optional<std::size_t> fewest_hosts;
};

Reach explore(const StageTable& table, const Moves& moves, bool until_any_route) {
  const Selections selections(HostCounts::of(table));
  Reach reach{std::vector(selections.size(), CutSet(table.cut_count()))};
  reach.cuts[0].set(0);
  for (std::size_t selection = 0; selection < selections.size(); ++selection) {
    const CutSet& reached = reach.cuts[selection];
    const std::size_t hosts = selections.hosts(selection);
    if (hosts >= reach.fewest_hosts.value_or(table.most_stages())) continue;
    for (std::size_t kind = 0; kind < table.kinds(); ++kind) {
      const std::optional<std::size_t> next = selections.with(selection, kind);
      if (!next) continue;
      CutSet& further = reach.cuts[*next];
      moves.add_ends(kind, reached, further);
      if (!further[table.goal()]) continue;
      reach.fewest_hosts = hosts + 1;
      if (until_any_route) return reach;
    }
  }
  return reach;
}

/// What decides between routes of one bottleneck and length.
struct Score {
  Ticks latency = unlimited;
  double unevenness = 0;  // the sum of the squared compute times

  auto operator<=>(const Score&) const = default;
};

/// Scores the rest of the route from each cut that lies on one of the shortest, going backwards.
class TieBreaker {
 public:
  TieBreaker(const StageTable& table, const Moves& moves)
      : table_(table),
        moves_(moves),
        selections_(HostCounts::of(table)),
        stops_(selections_.size()) {
    const Reach reach = explore(table, moves, false);
    for (std::size_t selection = selections_.size(); selection-- > 0;) {
      const CutSet& reached = reach.cuts[selection];
      const std::size_t hosts = selections_.hosts(selection);
      if (hosts < reach.fewest_hosts) add_stops(selection, reached);
      if (hosts == reach.fewest_hosts && reached[table.goal()]) {
        stops_[selection].push_back({table.goal()});
      }
    }
  }

  Route route() const {
    Route route;
    std::size_t selection = 0;
    const Stop* stop = &stops_[0].at(0);
    while (stop->cut != table_.goal()) {
      const std::size_t kind = leave(*stop, route.empty() ? 0 : route.back().kind).second;
      selection = *selections_.with(selection, kind);
      const Stop* next = &stops_[selection][stop->exits[kind].next_stop];
      route.push_back({kind, stop->cut, next->cut});
      stop = next;
    }
    return route;
  }

 private:
  struct Exit {
    Score rest;  // without the transfer into the next stage
    std::size_t next_stop = 0;
  };
  struct Stop {
    std::size_t cut = 0;
    std::vector<Exit> exits;  // by the kind of the next stage
  };

  /// The best score from there after a stage of that kind, and the kind that comes next for it.
  std::pair<Score, std::size_t> leave(const Stop& stop, std::size_t previous) const {
    if (stop.cut == table_.goal()) return {{.latency = 0}, 0};
    std::pair<Score, std::size_t> best;
    for (std::size_t kind = 0; kind < stop.exits.size(); ++kind) {
      Score score = stop.exits[kind].rest;
      score.latency += std::max(table_.link(previous, stop.cut), table_.link(kind, stop.cut));
      if (score < best.first) best = {score, kind};
    }
    return best;
  }

  void add_stops(std::size_t selection, const CutSet& reached) {
    std::vector<std::vector<Exit>> exits(table_.cut_count());
    for (std::size_t kind = 0; kind < table_.kinds(); ++kind) {
      const std::optional<std::size_t> next = selections_.with(selection, kind);
      for (std::size_t i = 0; next && i < stops_[*next].size(); ++i) {
        const Stop& stop = stops_[*next][i];
        const Score rest = leave(stop, kind).first;
        for (std::size_t from = stop.cut - std::min(stop.cut, moves_.longest); from < stop.cut;
             ++from) {
          if (!reached[from] || !moves_.has({kind, from, stop.cut})) continue;
          const Ticks compute = table_.compute({kind, from, stop.cut});
          const Score score{rest.latency + compute, rest.unevenness + compute * compute};
          exits[from].resize(table_.kinds());
          if (score <= exits[from][kind].rest) exits[from][kind] = {score, i};
        }
      }
    }
    for_each_cut(reached, [&](std::size_t cut) {
      if (!exits[cut].empty()) stops_[selection].push_back({cut, std::move(exits[cut])});
    });
  }

  const StageTable& table_;
  const Moves& moves_;
  Selections selections_;
  std::vector<std::vector<Stop>> stops_;  // by selection
};

}  // namespace

double exact_search_size(const HostCounts& hosts, std::size_t layers) {
  constexpr std::size_t word_bits = 64;
  const auto kinds = std::ssize(hosts.sizes) - std::ranges::count(hosts.sizes, 0);
  double size = static_cast<double>(kinds) * std::pow(std::max(layers, word_bits), 2);
  for (const std::size_t count : hosts.sizes) size *= static_cast<double>(count + 1);
  return size;
}

bool has_route(const StageTable& table, const Moves& moves) {
  return explore(table, moves, true).fewest_hosts.has_value();
}

std::optional<Route> find_best_route(const StageTable& table) {
  // Each trial moves an end of the interval to the time of some stage, so the two soon meet.
  Ticks low = 0;
  Ticks high = unlimited;
  while (low < high) {
    const Ticks limit = std::min(low + (high - low) / 2, std::nextafter(high, 0));
    const Moves moves = table.moves_within(limit);
    if (has_route(table, moves)) {
      high = moves.slowest;
    } else {
      low = moves.next;
    }
  }
  if (high == unlimited) return std::nullopt;
  return TieBreaker(table, table.moves_within(high)).route();
}

}  // namespace shardprof

#include "orchestrator/plan/beam_search.hpp"

#include <algorithm>
#include <random>
#include <unordered_set>

namespace shardprof {
namespace {

constexpr double steps_of_work = 2e6;
constexpr int most_tries = 4;
constexpr double least_width = 2;
constexpr double most_width = 256;

/// A route from the start to some place.
struct Partial {
  double cost = 0;
  std::uint64_t hosts_hash = 0;  // the same for the same hosts in any order
  std::size_t stages = 0;
  Move last;
  std::size_t parent = 0;  // among the partials at `last.from`
};

/// The cheapest partials that have reached a place, with no two on the same hosts.
struct Beam {
  std::vector<Partial> partials;
  double dearest = unlimited;  // of those kept, once some have been dropped

  void narrow(std::size_t width) {
    std::ranges::stable_sort(partials, {}, &Partial::cost);
    std::unordered_set<std::uint64_t> seen;
    std::erase_if(partials, [&](const Partial& partial) {
      return seen.size() == width || !seen.insert(partial.hosts_hash).second;
    });
    if (partials.size() == width) dearest = partials.back().cost;
  }

  void offer(const Partial& partial, std::size_t width) {
    if (partial.cost >= dearest) return;
    partials.push_back(partial);
    if (partials.size() >= 3 * width) narrow(width);
  }
};

Route route_of(const std::vector<Beam>& beams, const Partial& end) {
  Route route(end.stages);
  for (const Partial* at = &end; at->stages > 0; at = &beams[at->last.from].partials[at->parent]) {
    route[at->stages - 1] = at->last;
  }
  return route;
}

std::vector<std::size_t> hosts_used(const StageTable& table, const Route& route) {
  std::vector<std::size_t> used(table.kinds());
  for (const Move& move : route) ++used[move.kind];
  return used;
}

/// The route that gets furthest.
Route search(const StageTable& table, const Moves& moves, const Fans& fans,
             const HostPrices& prices, std::size_t most_stages) {
  const auto width =
      static_cast<std::size_t>(std::clamp(steps_of_work / fans.walk_size, least_width, most_width));
  const std::vector<double> to_goal = prices.costs_to_goal(fans);
  std::vector<std::uint64_t> hashes(table.kinds());
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the same question must get the same plan
  std::ranges::generate(hashes, std::mt19937_64());

  std::vector<Beam> beams(table.places());
  beams[0].partials.emplace_back();
  for (std::size_t from = 0; from < table.goal(); ++from) {
    beams[from].narrow(width);
    for (std::size_t i = 0; i < beams[from].partials.size(); ++i) {
      const Partial& partial = beams[from].partials[i];
      if (partial.stages == most_stages) continue;
      const std::vector<std::size_t> used = hosts_used(table, route_of(beams, partial));
      for (std::size_t kind = 0; kind < table.kinds(); ++kind) {
        if (used[kind] == table.hosts(kind)) continue;
        const double cost = partial.cost + prices.of(kind);
        for_each_place(moves.ends[kind][from], [&](std::size_t to) {
          if (cost + to_goal[to] > whole_budget) return;
          beams[to].offer(
              {cost, partial.hosts_hash + hashes[kind], partial.stages + 1, {kind, from, to}, i},
              width);
        });
      }
    }
  }
  while (beams.back().partials.empty()) beams.pop_back();
  return route_of(beams, *std::ranges::min_element(beams.back().partials, {}, &Partial::stages));
}

}  // namespace

std::optional<Route> find_some_route(const StageTable& table, const Moves& moves, HostPrices prices,
                                     std::size_t most_stages) {
  const Fans fans(table, moves);
  for (int tries = 0; tries < most_tries; ++tries) {
    prices.allow(most_stages);
    Route route = search(table, moves, fans, prices, most_stages);
    if (route.empty()) break;
    if (route.back().to == table.goal()) return route;
    const std::vector<std::size_t> used = hosts_used(table, route);
    for (std::size_t kind = 0; kind < table.kinds(); ++kind) {
      if (used[kind] == table.hosts(kind)) prices.make_dearer(kind);
    }
  }
  return std::nullopt;
}

}  // namespace shardprof

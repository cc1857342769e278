#include "orchestrator/plan/bounded_search.hpp"

#include "orchestrator/plan/beam_search.hpp"

namespace shardprof {
namespace {

/// Finer than any profile.
constexpr double precision = 1e-3;

/// How far above the bound the first route is looked for.
constexpr double first_margin = 0.008;

bool are_apart(Ticks low, Ticks high) { return high - low > precision * high; }

/// Leaves the prices as they are best just above the bound, where every scarce kind shows.
Ticks find_bound(const StageTable& table, Ticks unproven, HostPrices& prices) {
  Ticks bound = 0;
  while (are_apart(bound, unproven)) {
    const Moves moves = table.moves_within((bound + unproven) / 2);
    if (prices.rule_out(Fans(table, moves), table.most_stages())) {
      bound = moves.next;
    } else {
      unproven = moves.slowest;
    }
  }
  prices.rule_out(Fans(table, table.moves_within(std::max(bound, unproven))), table.most_stages());
  return bound;
}

/// Goes up from the bound in growing steps until there is a route, then narrows the last step.
std::optional<Route> find_route_above(const StageTable& table, Ticks bound,
                                      const HostPrices& prices) {
  std::optional<Route> best;
  Ticks low = bound;
  double margin = first_margin;
  while (low != unlimited && (!best || are_apart(low, table.bottleneck(*best)))) {
    const Moves moves =
        table.moves_within(best ? (low + table.bottleneck(*best)) / 2 : low * (1 + margin));
    if (auto route = find_some_route(table, moves, prices, table.most_stages())) {
      best = std::move(route);
    } else {
      low = moves.next;
      margin *= 2;
    }
  }
  return best;
}

void shed_hosts(const StageTable& table, HostPrices prices, Route& route) {
  const Moves moves = table.moves_within(table.bottleneck(route));
  std::size_t too_few = 0;
  // One fewer comes first, as that usually fails.
  for (std::size_t most = route.size() - 1; most > too_few; most = (too_few + route.size()) / 2) {
    const bool is_ruled_out = prices.rule_out(Fans(table, moves), most);
    if (auto found = is_ruled_out ? std::nullopt : find_some_route(table, moves, prices, most)) {
      route = std::move(*found);
    } else {
      too_few = most;
    }
  }
}

}  // namespace

bool finds_fitting_route(const StageTable& table) {
  HostPrices prices(table);
  const Moves moves = table.moves_within(any_time);
  return !prices.rule_out(Fans(table, moves), table.most_stages()) &&
         find_some_route(table, moves, prices, table.most_stages());
}

BoundedRoute find_good_route(const StageTable& table) {
  HostPrices prices(table);
  const Moves all = table.moves_within(any_time);
  if (prices.rule_out(Fans(table, all), table.most_stages())) return {.bound = unlimited};
  const HostPrices for_any_time = prices;
  BoundedRoute best{.bound = find_bound(table, all.slowest, prices)};
  best.route = find_route_above(table, best.bound, prices);
  if (!best.route) best.route = find_route_above(table, best.bound, for_any_time);
  if (best.route) shed_hosts(table, prices, *best.route);
  return best;
}

}  // namespace shardprof

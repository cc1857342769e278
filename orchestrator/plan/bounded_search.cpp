#include "orchestrator/plan/bounded_search.hpp"

#include "orchestrator/plan/beam_search.hpp"

namespace shardprof {
namespace {

/// Far finer than any profile.
constexpr double precision = 2e-4;

BoundedRoute attempt(const StageTable& table, const Moves& moves, HostPrices& prices,
                     std::size_t most_stages) {
  prices.allow(most_stages);
  // With room to spare, the prices from the attempt before are good enough.
  if (auto route = find_some_route(table, moves, prices, most_stages)) return {std::move(route)};
  if (prices.rule_out(Fans(table, moves), most_stages)) return {.bound = moves.next};
  return {find_some_route(table, moves, prices, most_stages)};
}

bool are_apart(Ticks low, Ticks high) { return high - low > precision * high; }

/// Returns the limit below which it found no route.
Ticks lower_bottleneck(const StageTable& table, HostPrices& prices, BoundedRoute& best) {
  Ticks low = 0;
  while (are_apart(low, table.bottleneck(*best.route))) {
    const Moves moves = table.moves_within((low + table.bottleneck(*best.route)) / 2);
    BoundedRoute found = attempt(table, moves, prices, table.most_stages());
    best.bound = std::max(best.bound, found.bound);
    if (found.route) {
      best.route = std::move(found.route);
    } else {
      low = moves.next;
    }
  }
  return low;
}

void raise_bound(const StageTable& table, HostPrices& prices, Ticks unproven, Ticks& bound) {
  while (are_apart(bound, unproven)) {
    const Moves moves = table.moves_within((bound + unproven) / 2);
    if (prices.rule_out(Fans(table, moves), table.most_stages())) {
      bound = moves.next;
    } else {
      unproven = moves.slowest;
    }
  }
}

void shed_hosts(const StageTable& table, HostPrices& prices, Route& route) {
  const Moves moves = table.moves_within(table.bottleneck(route));
  std::size_t too_few = 0;
  // One fewer comes first, as that usually fails.
  for (std::size_t most = route.size() - 1; most > too_few; most = (too_few + route.size()) / 2) {
    if (BoundedRoute found = attempt(table, moves, prices, most); found.route) {
      route = std::move(*found.route);
    } else {
      too_few = most;
    }
  }
}

}  // namespace

BoundedRoute find_fitting_route(const StageTable& table) {
  HostPrices prices(table);
  return attempt(table, table.moves_within(any_time), prices, table.most_stages());
}

BoundedRoute find_good_route(const StageTable& table) {
  BoundedRoute best = find_fitting_route(table);
  if (!best.route) return best;
  HostPrices prices(table);
  const Ticks unproven = lower_bottleneck(table, prices, best);
  shed_hosts(table, prices, *best.route);
  raise_bound(table, prices, unproven, best.bound);
  return best;
}

}  // namespace shardprof

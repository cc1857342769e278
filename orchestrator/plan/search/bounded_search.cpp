#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <unordered_set>

#include "orchestrator/plan/search/routes.hpp"

namespace shardprof {
namespace {

// A proof that no route exists, or failing that a guide to finding one.
//
// Give each kind of host a price, and each stage a fee, such that all the hosts and all the stages
// allowed cost 1 together. A route that has its hosts then costs at most 1. So if the cheapest
// route, with any number of each kind, costs more, there is none. This is the Lagrangian relaxation
// of the limits on hosts; whatever is overused is made more costly until that happens or time is
// up.

/// With room for rounding.
constexpr double whole_budget = 1 + 1e-9;

/// A price changes by at most this share in a round: the first in the first, the last in the last.
constexpr double first_step = 0.3;
constexpr double last_step = 0.002;
constexpr double steps_of_pricing = 4e7;
constexpr double least_rounds = 10;
constexpr double most_rounds = 1500;
/// So that a price which has been of no use can recover.
constexpr double least_share = 1e-6;

/// About how many steps it takes to walk over the moves, trying at most so many from each cut.
double walk_size(const Moves& moves, std::size_t most_ends) {
  constexpr std::size_t steps_per_start = 3;
  std::size_t steps = moves.ends.front().size();
  for (const std::vector<Ends>& ends : moves.ends) {
    for (std::size_t from = 0; from < ends.size(); ++from) {
      const std::size_t count = ends[from].last() - from;
      if (count > 0) steps += steps_per_start + std::min(count, most_ends);
    }
  }
  return static_cast<double>(steps);
}

/// What a search among `CheapestEnds` takes.
constexpr std::size_t steps_of_search = 16;

/// Finds the cheapest cut up to a given one, among those added. They are added from last to first.
class CheapestEnds {
 public:
  void add(std::size_t cut, const std::vector<double>& costs) {
    while (!cuts_.empty() && costs[cuts_.back()] >= costs[cut]) cuts_.pop_back();
    cuts_.push_back(cut);
  }
  std::optional<std::size_t> up_to(std::size_t last) const {
    const auto found = std::ranges::lower_bound(cuts_, last, std::greater());
    return found == cuts_.end() ? std::nullopt : std::optional(*found);
  }

 private:
  std::vector<std::size_t> cuts_;  // each cheaper than all that come before it in the model
};

class HostPrices {
 public:
  explicit HostPrices(const StageTable& table)
      : table_(table), supply_(table.kinds() + 1), prices_(table.kinds() + 1, 1) {
    for (std::size_t kind = 0; kind < table.kinds(); ++kind) {
      supply_[kind] = static_cast<double>(table.hosts(kind));
    }
    allow(table.most_stages());
  }

  /// Of one stage on that kind.
  double of(std::size_t kind) const { return prices_[kind] + prices_.back(); }
  /// By cut: the least that the rest of a route costs.
  std::vector<double> costs_to_goal(const Moves& moves) const {
    std::vector<Move> first_moves(table_.cut_count());
    return costs_to_goal(moves, first_moves);
  }

  /// Makes the cheapest route as costly as it can. True if that proves that there is none.
  bool rule_out(const Moves& moves, std::size_t most_stages) {
    const auto rounds = static_cast<int>(std::clamp(
        steps_of_pricing / walk_size(moves, steps_of_search), least_rounds, most_rounds));
    std::vector<Move> first_moves(table_.cut_count());
    std::vector<double> best;
    double highest_cost = -1;
    for (int round = 0; round < rounds; ++round) {
      allow(most_stages);
      const double cost = costs_to_goal(moves, first_moves).front();
      if (cost > whole_budget) return true;
      if (cost > highest_cost) {
        highest_cost = cost;
        best = prices_;
      }
      raise_overused(first_moves,
                     first_step * std::pow(last_step / first_step, 1.0 * round / rounds));
    }
    prices_ = best;
    return false;
  }

  /// Scales the prices so that the budget is 1 with that many stages.
  void allow(std::size_t most_stages) {
    supply_.back() = static_cast<double>(most_stages);
    const double least = least_share * std::ranges::max(prices_);
    for (double& price : prices_) price = std::max(price, least);
    const double budget = std::inner_product(prices_.begin(), prices_.end(), supply_.begin(), 0.0);
    for (double& price : prices_) price /= budget;
  }

  /// For a kind that a route has run out of. `allow` must follow.
  void raise_price(std::size_t kind) {
    constexpr double step = 0.1;
    const double usual = 1 / supply_.back();  // a price of nothing must rise too
    prices_[kind] += step * std::max(of(kind), usual);
  }

 private:
  std::vector<double> costs_to_goal(const Moves& moves, std::vector<Move>& first_moves) const {
    std::vector<double> costs(table_.cut_count(), unlimited);
    costs.back() = 0;
    std::vector<CheapestEnds> cheapest(table_.kinds());
    for (std::size_t from = table_.goal(); from-- > 0;) {
      for (std::size_t kind = 0; kind < table_.kinds(); ++kind) {
        const auto consider = [&](std::size_t to) {
          if (of(kind) + costs[to] >= costs[from]) return;
          costs[from] = of(kind) + costs[to];
          first_moves[from] = {kind, from, to};
        };
        if (moves.linked[kind][from + 1]) cheapest[kind].add(from + 1, costs);
        const Ends& ends = moves.ends[kind][from];
        if (const auto to = cheapest[kind].up_to(ends.all_to)) consider(*to);
        for (std::size_t to = ends.all_to + 1; to <= ends.last(); ++to) {
          if (moves.has({kind, from, to})) consider(to);
        }
      }
    }
    return costs;
  }

  void raise_overused(const std::vector<Move>& first_moves, double step) {
    std::vector<double> demand(supply_.size());
    for (std::size_t at = 0; at != table_.goal(); at = first_moves[at].to) {
      demand[first_moves[at].kind] += 1 / supply_[first_moves[at].kind];
      demand.back() += 1 / supply_.back();
    }
    const double most = std::ranges::max(demand);
    for (std::size_t i = 0; i < prices_.size(); ++i) prices_[i] *= 1 + step * demand[i] / most;
  }

  const StageTable& table_;
  // By kind, then for stages of any kind:
  std::vector<double> supply_;
  std::vector<double> prices_;
};

constexpr double steps_of_work = 2e6;
constexpr int most_tries = 4;
constexpr double least_width = 2;
constexpr double most_width = 256;
/// Of the moves from one cut, only so many of the longest are tried.
constexpr std::size_t most_tried_ends = 64;

/// A route from the start to some cut.
struct Partial {
  double cost = 0;
  std::uint64_t hosts_hash = 0;  // the same for the same hosts in any order
  std::size_t stages = 0;
  Move last;
  std::size_t parent = 0;  // among the partials at `last.from`
};

/// The cheapest partials that have reached a cut, with no two on the same hosts.
struct Beam {
  std::vector<Partial> partials;
  double highest_cost = unlimited;  // of those kept, once some have been dropped

  void narrow(std::size_t width) {
    std::ranges::stable_sort(partials, {}, &Partial::cost);
    std::unordered_set<std::uint64_t> seen;
    std::erase_if(partials, [&](const Partial& partial) {
      return seen.size() == width || !seen.insert(partial.hosts_hash).second;
    });
    if (partials.size() == width) highest_cost = partials.back().cost;
  }

  void offer(const Partial& partial, std::size_t width) {
    if (partial.cost >= highest_cost) return;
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
Route search(const StageTable& table, const Moves& moves, const HostPrices& prices,
             std::size_t most_stages) {
  const auto width = static_cast<std::size_t>(
      std::clamp(steps_of_work / walk_size(moves, most_tried_ends), least_width, most_width));
  const std::vector<double> to_goal = prices.costs_to_goal(moves);
  std::vector<std::uint64_t> hashes(table.kinds());
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the same question must get the same plan
  std::ranges::generate(hashes, std::mt19937_64());

  std::vector<Beam> beams(table.cut_count());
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
        std::size_t tried = 0;
        for (std::size_t to = moves.ends[kind][from].last(); to > from && tried < most_tried_ends;
             --to) {
          if (!moves.has({kind, from, to}) || to_goal[to] == unlimited) continue;
          ++tried;
          if (cost + to_goal[to] > whole_budget) continue;
          beams[to].offer(
              {cost, partial.hosts_hash + hashes[kind], partial.stages + 1, {kind, from, to}, i},
              width);
        }
      }
    }
  }
  while (beams.back().partials.empty()) beams.pop_back();
  return route_of(beams, *std::ranges::min_element(beams.back().partials, {}, &Partial::stages));
}

/// Goes from cut to cut, keeping at each only the cheapest few choices of hosts that reach it.
/// If that leads nowhere, it tries again with the kinds that ran out made more costly. It may still
/// miss a route that exists.
std::optional<Route> find_some_route(const StageTable& table, const Moves& moves, HostPrices prices,
                                     std::size_t most_stages) {
  for (int tries = 0; tries < most_tries; ++tries) {
    prices.allow(most_stages);
    Route route = search(table, moves, prices, most_stages);
    if (route.empty()) break;
    if (route.back().to == table.goal()) return route;
    const std::vector<std::size_t> used = hosts_used(table, route);
    for (std::size_t kind = 0; kind < table.kinds(); ++kind) {
      if (used[kind] == table.hosts(kind)) prices.raise_price(kind);
    }
  }
  return std::nullopt;
}

/// Finer than any profile.
constexpr double time_precision = 1e-3;

/// How far above the bound the first route is looked for.
constexpr double first_margin = 0.008;

bool are_apart(Ticks low, Ticks high) { return high - low > time_precision * high; }

/// Leaves the prices as they are best just above the bound, where every scarce kind shows.
Ticks find_bound(const StageTable& table, Ticks unproven, HostPrices& prices) {
  Ticks bound = 0;
  while (are_apart(bound, unproven)) {
    const Moves moves = table.moves_within((bound + unproven) / 2);
    if (prices.rule_out(moves, table.most_stages())) {
      bound = moves.next;
    } else {
      unproven = moves.slowest;
    }
  }
  prices.rule_out(table.moves_within(std::max(bound, unproven)), table.most_stages());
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
    const bool is_ruled_out = prices.rule_out(moves, most);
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
  return !prices.rule_out(moves, table.most_stages()) &&
         find_some_route(table, moves, prices, table.most_stages());
}

BoundedRoute find_good_route(const StageTable& table) {
  HostPrices prices(table);
  const Moves all = table.moves_within(any_time);
  if (prices.rule_out(all, table.most_stages())) return {.bound = unlimited};
  const HostPrices for_any_time = prices;
  BoundedRoute best{.bound = find_bound(table, all.slowest, prices)};
  best.route = find_route_above(table, best.bound, prices);
  if (!best.route) best.route = find_route_above(table, best.bound, for_any_time);
  if (!best.route) return best;
  // Within the precision, more resources could otherwise end at a slightly slower route.
  while (auto quicker =
             find_some_route(table, table.moves_within(table.bottleneck(*best.route) - 1), prices,
                             table.most_stages()))
    best.route = std::move(quicker);
  shed_hosts(table, prices, *best.route);
  return best;
}

}  // namespace shardprof

#include "orchestrator/plan/host_prices.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardprof {
namespace {

/// A price changes by at most this share in a round: the first in the first, the last in the last.
constexpr double first_step = 0.3;
constexpr double last_step = 0.002;
constexpr double steps_of_work = 4e7;
constexpr double least_rounds = 10;
constexpr double most_rounds = 1500;
/// So that a price which has been of no use can recover.
constexpr double least_share = 1e-6;

}  // namespace

Fans::Fans(const StageTable& table, const Moves& moves) {
  constexpr std::size_t steps_per_fan = 3;
  for (auto from = static_cast<std::uint32_t>(table.goal()); from-- > 0;) {
    for (std::uint32_t kind = 0; kind < table.kinds(); ++kind) {
      Fan* fan = nullptr;
      for_each_place(moves.ends[kind][from], [&](std::size_t place) {
        const auto to = static_cast<std::uint32_t>(place);
        if (fan == nullptr || fan->last_to + 1 != to) {
          fan = &from_last_to_first.emplace_back(Fan{kind, from, to});
        }
        fan->last_to = to;
      });
    }
  }
  walk_size =
      static_cast<double>(table.places() + moves.count + steps_per_fan * from_last_to_first.size());
}

HostPrices::HostPrices(const StageTable& table)
    : table_(table), supply_(table.kinds() + 1), prices_(table.kinds() + 1, 1) {
  for (std::size_t kind = 0; kind < table.kinds(); ++kind) {
    supply_[kind] = static_cast<double>(table.hosts(kind));
  }
  allow(table.most_stages());
}

void HostPrices::allow(std::size_t most_stages) {
  supply_.back() = static_cast<double>(most_stages);
  const double least = least_share * std::ranges::max(prices_);
  for (double& price : prices_) price = std::max(price, least);
  const double budget = std::inner_product(prices_.begin(), prices_.end(), supply_.begin(), 0.0);
  for (double& price : prices_) price /= budget;
}

void HostPrices::make_dearer(std::size_t kind) {
  constexpr double step = 0.1;
  const double usual = 1 / supply_.back();  // a price of nothing must rise too
  prices_[kind] += step * std::max(of(kind), usual);
}

std::vector<double> HostPrices::costs_to_goal(const Fans& fans) const {
  std::vector<Move> first_moves(table_.places());
  return costs_to_goal(fans, first_moves);
}

std::vector<double> HostPrices::costs_to_goal(const Fans& fans,
                                              std::vector<Move>& first_moves) const {
  std::vector<double> costs(table_.places(), unlimited);
  costs.back() = 0;
  for (const auto& [kind, from, first_to, last_to] : fans.from_last_to_first) {
    const auto rest = std::min_element(costs.begin() + first_to, costs.begin() + last_to + 1);
    if (of(kind) + *rest >= costs[from]) continue;
    costs[from] = of(kind) + *rest;
    first_moves[from] = {kind, from, static_cast<std::size_t>(rest - costs.begin())};
  }
  return costs;
}

void HostPrices::raise_overused(const std::vector<Move>& first_moves, double step) {
  std::vector<double> demand(supply_.size());
  for (std::size_t at = 0; at != table_.goal(); at = first_moves[at].to) {
    demand[first_moves[at].kind] += 1 / supply_[first_moves[at].kind];
    demand.back() += 1 / supply_.back();
  }
  const double most = std::ranges::max(demand);
  for (std::size_t i = 0; i < prices_.size(); ++i) prices_[i] *= 1 + step * demand[i] / most;
}

bool HostPrices::rule_out(const Fans& fans, std::size_t most_stages) {
  const auto rounds =
      static_cast<int>(std::clamp(steps_of_work / fans.walk_size, least_rounds, most_rounds));
  std::vector<Move> first_moves(table_.places());
  std::vector<double> best;
  double dearest = -1;
  for (int round = 0; round < rounds; ++round) {
    allow(most_stages);
    const double cost = costs_to_goal(fans, first_moves).front();
    if (cost > whole_budget) return true;
    if (cost > dearest) {
      dearest = cost;
      best = prices_;
    }
    raise_overused(first_moves,
                   first_step * std::pow(last_step / first_step, 1.0 * round / rounds));
  }
  prices_ = best;
  return false;
}

}  // namespace shardprof

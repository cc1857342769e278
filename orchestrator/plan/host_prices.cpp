#include "orchestrator/plan/host_prices.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardprof {
namespace {

/// A price changes by at most this share in a round: the first in the first, the last in the last.
constexpr double first_step = 0.3;
constexpr double last_step = 0.002;
constexpr double steps_of_work = 1e8;
constexpr double least_rounds = 10;
constexpr double most_rounds = 1500;
/// So that a price which has been of no use can recover.
constexpr double least_share = 1e-6;

}  // namespace

double walk_size(const StageTable& table, const Moves& moves) {
  const std::size_t words = table.places() / Places::bits_per_block + 1;
  return static_cast<double>(moves.count + table.kinds() * table.places() * words);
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

std::vector<double> HostPrices::costs_to_goal(const Moves& moves) const {
  std::vector<Move> first_moves(table_.places());
  return costs_to_goal(moves, first_moves);
}

std::vector<double> HostPrices::costs_to_goal(const Moves& moves,
                                              std::vector<Move>& first_moves) const {
  std::vector<double> costs(table_.places(), unlimited);
  costs.back() = 0;
  for (std::size_t from = table_.goal(); from-- > 0;) {
    for (std::size_t kind = 0; kind < table_.kinds(); ++kind) {
      const double price = of(kind);
      for_each_place(moves.ends[kind][from], [&](std::size_t to) {
        if (price + costs[to] >= costs[from]) return;
        costs[from] = price + costs[to];
        first_moves[from] = {kind, from, to};
      });
    }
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

bool HostPrices::rule_out(const Moves& moves, std::size_t most_stages) {
  const auto rounds = static_cast<int>(
      std::clamp(steps_of_work / walk_size(table_, moves), least_rounds, most_rounds));
  std::vector<Move> first_moves(table_.places());
  std::vector<double> best;
  double dearest = -1;
  for (int round = 0; round < rounds; ++round) {
    allow(most_stages);
    const double cost = costs_to_goal(moves, first_moves).front();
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

// The best route, by dynamic programming over how many hosts of each kind have been used.
#pragma once

#include <optional>

#include "orchestrator/plan/search/stage_table.hpp"

namespace shardprof {

/// So many hosts of each kind.
struct HostCounts {
  std::vector<std::size_t> sizes;

  static HostCounts of(const HostKinds& hosts) {
    HostCounts all;
    for (std::size_t kind = 0; kind < hosts.kinds(); ++kind) all.sizes.push_back(hosts.hosts(kind));
    return all;
  }
};

/// Numbers each choice of so many hosts of each kind. Another host always gives a higher number.
class Selections {
 public:
  explicit Selections(const HostCounts& hosts) {
    for (const std::size_t count : hosts.sizes) strides_.push_back(strides_.back() * (count + 1));
  }

  std::size_t size() const { return strides_.back(); }
  std::size_t hosts(std::size_t selection) const {
    std::size_t total = 0;
    for (std::size_t kind = 0; kind + 1 < strides_.size(); ++kind) {
      total += selection % strides_[kind + 1] / strides_[kind];
    }
    return total;
  }
  /// Empty if the kind has no host left.
  std::optional<std::size_t> with(std::size_t selection, std::size_t kind) const {
    if (selection % strides_[kind + 1] + strides_[kind] >= strides_[kind + 1]) return std::nullopt;
    return selection + strides_[kind];
  }
  /// Empty if it has no host of the kind.
  std::optional<std::size_t> without(std::size_t selection, std::size_t kind) const {
    if (selection % strides_[kind + 1] < strides_[kind]) return std::nullopt;
    return selection - strides_[kind];
  }

 private:
  std::vector<std::size_t> strides_{1};
};

/// Grows as the search's time does: the product of each kind's hosts plus one, times the kinds,
/// times the square of the layers, of which it counts at least 64.
double exact_search_size(const HostCounts& hosts, std::size_t layers);

bool has_route(const StageTable& table, const Moves& moves);

/// With the least bottleneck, then the fewest hosts, then the least latency, then the most even
/// stages. Empty if there is none.
std::optional<Route> find_best_route(const StageTable& table);

// For problems too large to search exactly: a good route, and a bound on how good the best is.

struct BoundedRoute {
  std::optional<Route> route;
  Ticks bound = 0;  // no route has a smaller bottleneck; infinite if there is proven to be none
};

/// Any route, however slow.
bool finds_fitting_route(const StageTable& table);

BoundedRoute find_good_route(const StageTable& table);

}  // namespace shardprof

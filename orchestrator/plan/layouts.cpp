#include "orchestrator/plan/layouts.hpp"

#include <fmt/format.h>

#include "orchestrator/results/corrections.hpp"

namespace shardprof {
namespace {

/// A host that states no devices has just those of one group.
int groups_in(const ClusterType& type, int degree) {
  return type.resources.devices.value_or(degree) / degree;
}

// Collectives

/// A rate says nothing of small ones. This is about what NCCL takes for those within a host.
constexpr double usual_interconnect_latency_s = 10e-6;

class Collectives {
 public:
  Collectives(const Resources& resources, const Results& share) {
    for (const auto& [bytes, reduce_s, gather_s] : share.runtime.collectives) {
      reduce_s_[static_cast<double>(bytes)] = reduce_s;
      gather_s_[static_cast<double>(bytes)] = gather_s;
    }
    if (!resources.interconnect_bytes_per_s) return;
    // In a ring, each rank sends all but its own part once to gather, and twice to add up.
    constexpr double many_bytes = 1e12;
    const double latency_s = resources.interconnect_latency_s.value_or(
        reduce_s_.empty() ? usual_interconnect_latency_s : reduce_s_.begin()->second);
    const double once_s =
        many_bytes * (1 - 1.0 / share.degree()) / *resources.interconnect_bytes_per_s;
    reduce_s_ = {{0, latency_s}, {many_bytes, latency_s + 2 * once_s}};
    gather_s_ = {{0, latency_s}, {many_bytes, latency_s + once_s}};
  }

  double forward_s(const Row& row, const Workload& workload) const {
    double seconds = 0;
    for (const Collective& one : row.collectives) {
      seconds += one.count * along(one.kind == "all_reduce" ? reduce_s_ : gather_s_,
                                   static_cast<double>(one.bytes_at(workload)));
    }
    return seconds;
  }

 private:
  Line reduce_s_;
  Line gather_s_;
};

/// The ranks of a CPU slow each other down as stages do, which takes the place of that.
void add_collectives(LayerCost& layer, const Row& row, const Results& share,
                     const Collectives& collectives) {
  const auto lengthen = [&](auto& cost, const Workload& workload) {
    const Line sharing = sharing_at(layer.factors, workload);
    const double factor = sharing.empty() ? 1 : along(sharing, share.degree());
    // The backward pass adds up the gradient of each input that the forward one has spread.
    const double added_s = (workload.trains() ? 2 : 1) * collectives.forward_s(row, workload);
    cost.time_s = factor * cost.time_s + added_s;
    if (cost.queued) cost.queued->device_s += added_s;
    return added_s;
  };
  for (auto& [workload, cost] : layer.curves.points) lengthen(cost, workload);
  if (const double added_s = lengthen(layer, share.workload()); layer.time_s > 0) {
    const double own = 1 - added_s / layer.time_s;
    layer.training.forward_share = std::lerp(0.5, layer.training.forward_share, own);
    layer.training.optimizer_share *= own;
  }
  std::erase_if(layer.factors, [](const Factor& one) { return one.stages > 1; });
  layer.sharing.clear();
}

/// A server divides every cache, even where the model's own plan keeps one whole on each rank.
void divide_as_servers_do(Curves& curves, const Row& whole, const Results& share) {
  const int parts = share.settings.cache_parts.value_or(share.degree());
  curves.kv_bytes_per_token = whole.kv_bytes_per_token.value_or(0) / parts;
  curves.state_bytes = whole.state_bytes / (whole.state_window > 0 ? parts : share.degree());
}

// Layouts

/// It is empty if that degree can be planned.
std::string obstacle_to_degree(const Scenario& whole, const LayoutRules& rules, int degree) {
  if (degree == 1) return "";
  if (!rules.no_degree.empty()) return rules.no_degree;
  bool has_room = false;
  for (std::size_t i = 0; i < whole.cluster.size(); ++i) {
    const ClusterType& type = whole.cluster[i];
    if (groups_in(type, degree) == 0) continue;
    has_room = true;
    const Results* share = whole.with_shares->at(i).at_degree(degree);
    if (share == nullptr || !missing_layers(*share).empty()) {
      return fmt::format("{} has not measured it; profile with --tensor-parallel {}",
                         type.results.string(), degree);
    }
    if (share->runtime.collectives.empty() && !type.resources.interconnect_bytes_per_s) {
      return type.results.string() +
             " has not measured the all-reduce; give the rate between a host's devices with "
             "--interconnect, or with that key in the cluster file";
    }
    if (type.resources.interconnect_bytes_per_s == 0) return "the interconnect has no bandwidth";
    if (!rules.copies_heads && share->settings.cache_parts.value_or(degree) != degree)
      return "the plan's consumer needs a head of keys and values for each rank";
  }
  return has_room ? "" : "no host has as many devices";
}

std::vector<int> degrees_for(const Scenario& whole, const PlanRequest& request,
                             const LayoutRules& rules, std::vector<std::string>& notes) {
  if (request.tensor_parallel || request.has_stages) {
    const int degree = request.tensor_parallel.value_or(1);
    if (const std::string obstacle = obstacle_to_degree(whole, rules, degree); !obstacle.empty())
      throw UsageError(fmt::format("--tensor-parallel {} cannot be planned: {}", degree, obstacle));
    return {degree};
  }
  std::set<int> measured{1};
  for (const Results& profile : *whole.with_shares) {
    for (const Results& share : profile.shares) measured.insert(share.degree());
  }
  std::vector<int> degrees;
  for (const int degree : measured) {
    const std::string obstacle = obstacle_to_degree(whole, rules, degree);
    if (obstacle.empty()) degrees.push_back(degree);
    if (!obstacle.empty() && rules.no_degree.empty())
      notes.push_back(fmt::format("the degree {} is left out: {}", degree, obstacle));
  }
  return degrees;
}

/// What one replica has of a type.
struct Portion {
  int hosts = 0;
  int groups = 0;  // It has so many of each of those.
};

Portion portion_of(const ClusterType& type, const Layout& layout) {
  const int all = groups_in(type, layout.degree);
  const int groups = layout.groups_per_host > 0 ? layout.groups_per_host : all;
  const int hosts = static_cast<int>(type.hosts.size()) / layout.host_sets;
  return groups == 0 || groups > all || hosts == 0 ? Portion() : Portion{hosts, groups};
}

/// Returns how many replicas run side by side on each set of hosts. It is 0 if there is no host.
int replicas_in_set(const Cluster& cluster, const Layout& layout) {
  int least = 0;
  for (const ClusterType& type : cluster) {
    const Portion own = portion_of(type, layout);
    if (own.hosts == 0) continue;
    const int count = groups_in(type, layout.degree) / own.groups;
    least = least == 0 ? count : std::min(least, count);
  }
  return least;
}

int hosts_in_replica(const Cluster& cluster, const Layout& layout) {
  int hosts = 0;
  for (const ClusterType& type : cluster) hosts += portion_of(type, layout).hosts;
  return hosts;
}

/// Lists the ways to divide so many that leave the fewest over, as the numbers of parts.
std::vector<int> even_divisions(int count) {
  std::vector<int> all;
  for (int parts = count; parts > 0; --parts) {
    if (count / (count / parts) == parts) all.push_back(parts);
  }
  return all;
}

std::vector<Layout> layouts_at(int degree, const Cluster& cluster, const PlanRequest& request,
                               const LayoutRules& rules) {
  const std::optional<int> asked = rules.most_replicas > 0 ? request.training.replicas : 1;
  const bool chooses = std::ranges::any_of(
      cluster, [](const ClusterType& type) { return type.resources.devices.has_value(); });
  std::set<int> sizes;
  int most_hosts = 0;
  for (const ClusterType& type : cluster) {
    const int groups = groups_in(type, degree);
    for (const int parts : even_divisions(groups)) sizes.insert(groups / parts);
    most_hosts = std::max(most_hosts, static_cast<int>(type.hosts.size()));
  }
  std::vector<int> all_sets = even_divisions(most_hosts);
  if (asked && std::ranges::count(all_sets, *asked) == 0) all_sets.push_back(*asked);
  std::vector<Layout> all;
  for (const int sets : all_sets) {
    for (const int size : sizes) {
      // Without that rule, the largest size stands for all of each host's devices.
      const bool is_all = size == *sizes.rbegin() && !rules.has_equal_hosts;
      const Layout layout{degree, is_all ? 0 : size, sets};
      const int side_by_side = replicas_in_set(cluster, layout);
      const int replicas = sets * side_by_side;
      // Replicas that share hosts and also span them would only use the links more.
      const bool is_needless = side_by_side > 1 && hosts_in_replica(cluster, layout) > 1 &&
                               cluster.size() == 1 && !asked;
      const int most = chooses && !request.has_stages ? std::max(rules.most_replicas, 1) : 1;
      if (replicas > 0 && !is_needless && (asked ? replicas == *asked : replicas <= most))
        all.push_back(layout);
    }
  }
  return all;
}

std::string name_of_group(const Seat& seat, const ClusterType& type, int degree) {
  if (groups_in(type, degree) == 1) return seat.host;
  return fmt::format("{}:{}", seat.host,
                     layers_cell(LayerRange{seat.first_device, seat.first_device + degree - 1}));
}

/// Returns the type with the first replica's groups as its hosts, and adds their seats.
ClusterType grouped(ClusterType type, const Results& profile, const Cluster& cluster,
                    const Layout& layout, std::map<std::string, std::vector<Seat>>& seats) {
  const auto [hosts, groups] = portion_of(type, layout);
  const int side_by_side = replicas_in_set(cluster, layout);
  std::vector<std::string> names;
  for (int place = 0; place < hosts * groups; ++place) {
    std::vector<Seat> own;
    own.reserve(static_cast<std::size_t>(layout.host_sets) * side_by_side);
    for (int replica = 0; replica < layout.host_sets * side_by_side; ++replica) {
      own.push_back({type.hosts[replica / side_by_side * hosts + place / groups],
                     (replica % side_by_side * groups + place % groups) * layout.degree});
      own.back().name = name_of_group(own.back(), type, layout.degree);
    }
    seats[names.emplace_back(own.front().name)] = own;
  }
  Resources& resources = type.resources;
  const auto memory_bytes =
      resources.memory_bytes ? resources.memory_bytes : profile.system.memory_bytes.quantity();
  if (!profile.is_accelerated() && !resources.states_memory() && memory_bytes) {
    resources.memory_bytes = resources.detected_bytes =
        std::floor(*memory_bytes / resources.devices.value_or(layout.degree));
  }
  if (hosts_in_replica(cluster, layout) == 1) {
    resources.bytes_per_s = resources.interconnect_bytes_per_s;
    resources.latency_s = resources.interconnect_latency_s;
    type.hand_over.clear();
  }
  type.hosts = std::move(names);
  return type;
}

}  // namespace

std::vector<Layout> layouts_for(const Scenario& whole, const PlanRequest& request,
                                const LayoutRules& rules, std::vector<std::string>& notes) {
  const std::vector<int> degrees = degrees_for(whole, request, rules, notes);
  if (request.layout && request.layout->degree == degrees.front() &&
      replicas_in_set(whole.cluster, *request.layout) > 0)
    return {*request.layout};
  std::vector<Layout> all;
  for (const int degree : degrees)
    std::ranges::copy(layouts_at(degree, whole.cluster, request, rules), std::back_inserter(all));
  if (all.empty()) {
    throw UsageError(fmt::format("the hosts' devices cannot be divided equally among {}",
                                 counted(request.training.replicas.value_or(1), "replica")));
  }
  return request.has_stages ? std::vector{all.back()} : all;
}

Scenario laid_out(const Scenario& whole, const PlanRequest& request, const LayoutRules& rules,
                  const Layout& layout) {
  Cluster cluster;
  std::vector<Results> shares;
  std::vector<const Results*> wholes;
  std::map<std::string, std::vector<Seat>> seats;
  for (std::size_t i = 0; i < whole.cluster.size(); ++i) {
    if (portion_of(whole.cluster[i], layout).hosts == 0) continue;
    shares.push_back(*wholes.emplace_back(&whole.with_shares->at(i))->at_degree(layout.degree));
    cluster.push_back(grouped(whole.cluster[i], shares.back(), whole.cluster, layout, seats));
  }
  std::vector<std::string> warnings = whole.warnings;
  Scenario scenario = scenario_of(cluster, std::move(shares), request, warnings);
  for (Problem* problem : {&scenario.problem, &scenario.as_profiled}) {
    for (std::size_t type = 0; layout.degree > 1 && type < problem->types.size(); ++type) {
      const Results& share = scenario.profiles[type];
      const Collectives collectives(cluster[type].resources, share);
      Capacity& capacity = problem->types[type].capacity;
      capacity.ranges.clear();
      for (const auto& [range, row] : share.layer_rows) {
        LayerCost& layer = capacity.layers[range.first - 1];
        add_collectives(layer, row, share, collectives);
        const Row* all = wholes[type]->layer_row(range.first);
        if (rules.is_server && problem == &scenario.problem && all != nullptr)
          divide_as_servers_do(layer.curves, *all, share);
      }
    }
  }
  scenario.problem.is_one_machine = whole.problem.is_one_machine;
  // With one results file, --stages counts the hosts.
  if (!request.cluster.empty() || request.results.size() > 1)
    scenario.problem.most_stages = whole.problem.most_stages;
  scenario.cluster = whole.cluster;
  scenario.warnings = std::move(warnings);
  scenario.layout = layout;
  scenario.replicas = layout.host_sets * replicas_in_set(whole.cluster, layout);
  scenario.seats = std::move(seats);
  return scenario;
}

}  // namespace shardprof

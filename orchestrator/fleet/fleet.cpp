#include "orchestrator/fleet/fleet.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/fleet/folder.hpp"
#include "orchestrator/fleet/inventory.hpp"
#include "orchestrator/fleet/leader.hpp"
#include "orchestrator/fleet/links.hpp"
#include "orchestrator/fleet/types.hpp"
#include "orchestrator/profile/shares.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof::fleet {
namespace {

/// Of a results file for that host. `model` describes the run on rank 0, whose passes all take.
Results describe_run(Results model, const rpc::Description& host) {
  Settings& settings = model.settings;
  Settings own = host.settings;
  own.warmup_passes = settings.warmup_passes;
  own.iterations = settings.iterations;
  own.max_time = settings.max_time;
  settings.device_memory_budget_bytes = {};
  settings = filled_from(own, settings);
  model.system = host.system;
  model.runtime = host.runtime;
  return model;
}

/// By type, or by kind where that is undecided, in the order of their first ranks. Throws if a file
/// holds other measurements.
std::vector<DeviceGroup> open_groups(const Folder& folder, const Descriptions& descriptions,
                                     const Results& model) {
  std::vector<DeviceGroup> groups;
  for (const auto& [rank, description] : descriptions) {
    const HostRecord& host = folder.inventory.hosts[rank];
    const std::string& type = host.type.empty() ? host.kind : host.type;
    auto group = std::ranges::find(groups, type, &DeviceGroup::type);
    if (group == groups.end()) {
      ResultsStore store(folder.results_path(type), model.degree());
      group = groups.insert(group, {type, {}, describe_run(model, description), std::move(store)});
      group->store.begin(group->description);
    }
    group->ranks.push_back(rank);
  }
  return groups;
}

/// Only --type can have put unlike hosts together.
void check_alike(const DeviceGroup& group, const Descriptions& descriptions, const Hosts& hosts,
                 Console& console) {
  const int first = group.ranks.front();
  const auto device = [&](int rank) {
    return device_kind(descriptions.at(rank).settings.device.text());
  };
  for (const int rank : group.ranks) {
    const std::string pair = fmt::format("{} and {} are both of the type {}", hosts[first].name,
                                         hosts[rank].name, group.type);
    if (device(rank) != device(first)) {
      throw UsageError(fmt::format("{}, but run on {} and {}; give each its own --type", pair,
                                   device(first), device(rank)));
    }
    if (kind_of(descriptions.at(rank)) == kind_of(descriptions.at(first))) continue;
    console.warning(pair +
                    ", though their hardware or settings differ; the results describe the first");
  }
}

std::vector<Link> measure_links(std::vector<HostRecord>& records, Leader& leader,
                                Console& console) {
  const Hosts& hosts = leader.hosts();
  const std::set<std::pair<int, int>> pairs = pairs_to_probe(hosts);
  console.note(pairs.empty()
                   ? "there is one host, so no link is measured; mpirun or srun starts more"
                   : "measuring " + counted(std::ssize(pairs), "link"));
  std::vector<Link> links;
  for (const auto& [a, b] : pairs) {
    const bool shares_cpu = share_a_cpu(hosts[a].self, hosts[b].self);
    const auto ends = leader.ask(
        std::map<int, rpc::ProbeLink>{{a, {b, true, shares_cpu}}, {b, {a, false, shares_cpu}}});
    const rpc::LinkFigures& figures = ends.at(a);
    for (const auto& [rank, end] : ends) {
      const auto known = own_end(hosts[rank].name, links);
      if (!known || figures.bytes_per_s > known->bytes_per_s)
        records[rank].hand_over = end.hand_over;
    }
    if (is_unsteady(figures)) {
      console.warning(fmt::format(
          "the latency between {} and {} was {}, but at best {}; if a host or the link was "
          "only busy, run the command again",
          hosts[a].name, hosts[b].name, format_seconds(figures.latency_s),
          format_seconds(figures.least_latency_s)));
    }
    links.push_back({hosts[a].name, hosts[b].name, figures.bytes_per_s, figures.latency_s});
  }
  for (const Link& link : unexplained_links(links)) {
    console.warning(fmt::format(
        "the link between {} and {} ({}, {}) is far slower than their others, which a cluster file "
        "cannot say; lower its figures if a plan joins the two",
        link.from, link.to, format_bandwidth(link.bytes_per_s), format_seconds(link.latency_s)));
  }
  return links;
}

bool any_wants_distinct(const ProfileRequest& profile, const ProfileSetup& setup,
                        const std::vector<DeviceGroup>& groups, const Descriptions& descriptions,
                        Console& console) {
  for (const DeviceGroup& group : groups) {
    for (const int rank : group.ranks) {
      if (wants_distinct(profile.distinct, setup, descriptions.at(rank).budget.capacity,
                         profile.force ? nullptr : group.store.saved(), console))
        return true;
    }
  }
  return false;
}

/// Each type has all the layers that it can hold, and each layer has a type.
bool can_be_planned(const std::vector<DeviceGroup>& groups, int layers, Console& console) {
  std::set<int> held;
  for (const DeviceGroup& group : groups) {
    const Results* results = group.store.saved();
    if (results == nullptr) return false;
    std::set<int> too_large;
    for (int layer = 1; layer <= layers; ++layer) {
      const Row* row = results->layer_row(layer);
      if (!results->is_too_large(layer) && (row == nullptr || !row->is_finished())) return false;
      (row == nullptr ? too_large : held).insert(layer);
    }
    if (too_large.empty()) continue;
    console.warning(fmt::format(
        "{} is too small for {}, so a plan will give it only other layers", group.type,
        join(runs_of(too_large), ", ", [](const LayerRange& range) { return to_string(range); })));
  }
  return std::ssize(held) == layers;
}

/// A folder that is resumed keeps the type that its results are in.
ModelRequest resumed_model(const ModelRequest& model, const Folder& folder) {
  for (const HostRecord& host : folder.inventory.hosts) {
    const ResultsStore store(folder.results_path(host.type.empty() ? host.kind : host.type));
    if (store.saved() != nullptr) return in_type_of(*store.saved(), model);
  }
  return model;
}

/// A rank that has a machine to itself stands for all the machine's accelerators.
void count_devices(std::vector<DeviceGroup>& groups, const Descriptions& descriptions,
                   const Hosts& hosts) {
  for (DeviceGroup& group : groups) {
    group.devices = limits::devices;
    for (const int rank : group.ranks) {
      const auto& accelerator = descriptions.at(rank).accelerator;
      const auto on_machine = std::ranges::count_if(
          hosts, [&](const auto& one) { return one.self.hostname == hosts[rank].self.hostname; });
      group.devices =
          std::min(group.devices, accelerator && on_machine == 1 ? accelerator->count : 1);
    }
  }
}

/// The hosts have their types by now. It returns false if a layer has failed.
bool survey_share(const ProfileRequest& profile, const ProfileSetup& setup, const Folder& folder,
                  const Descriptions& descriptions, RankServer& server, Leader& leader,
                  Console& console) {
  const int degree = setup.description.degree();
  console.note(fmt::format("the share of one of {} ranks", degree));
  std::vector<DeviceGroup> groups = open_groups(folder, descriptions, setup.description);
  const bool distinct = any_wants_distinct(profile, setup, groups, descriptions, console);
  Supplier supplier(setup, distinct ? server.profiler().find_classes(setup) : LayerClasses(),
                    descriptions, server.profiler(), leader, console);
  const bool went_well =
      gather_rows(groups, folder.inventory.hosts, profile, supplier, leader, console);
  for (DeviceGroup& group : groups) {
    const Results* saved = group.store.saved();
    if (saved == nullptr || (!profile.force && !saved->runtime.collectives.empty())) continue;
    const int rank = group.ranks.front();
    const rpc::TimeCollectives request{degree, largest_collective_bytes(setup)};
    group.store.put_collectives(leader.ask_each({rank}, request).at(rank).by_size);
    group.store.save();
  }
  return went_well;
}

int survey(const FleetRequest& request, RankServer& server, Leader& leader, bool& has_outdated,
           Console& console) {
  const ProfileRequest& profile = request.profile;
  leader.measure_by(request.turns);
  Folder folder(request.folder, profile.input_files());
  Inventory& inventory = folder.inventory;
  const Descriptions descriptions = leader.ask_each(leader.all_ranks(), rpc::Describe{});
  inventory.hosts = list_hosts(leader.hosts(), descriptions,
                               profile.force ? std::vector<HostRecord>() : inventory.hosts);
  const auto batch_size =
      profile.batch_sizes.empty() ? std::nullopt : std::optional(profile.batch_sizes.front());
  const ModelRequest model = resumed_model(profile.model, folder);
  const auto set_up = [&](int degree) {
    return set_up_profile(share_of(model, degree), batch_size, server.describe(), nullptr,
                          server.spawner(), console);
  };
  const ProfileSetup setup = set_up(1);
  check_degrees(setup, model, profile.degrees, batch_size, server.spawner(), console);
  say_why_eager(setup.model, console);
  // So that what is wrong with the folder or the types is found before anything is measured.
  const std::vector<DeviceGroup> kinds = open_groups(folder, descriptions, setup.description);
  for (const DeviceGroup& group : kinds) check_alike(group, descriptions, leader.hosts(), console);

  const bool distinct = any_wants_distinct(profile, setup, kinds, descriptions, console);
  Supplier supplier(setup, distinct ? server.profiler().find_classes(setup) : LayerClasses(),
                    descriptions, server.profiler(), leader, console);
  inventory.links = measure_links(inventory.hosts, leader, console);
  settle_types(inventory.hosts, supplier, leader, console);
  std::vector<DeviceGroup> groups = open_groups(folder, descriptions, setup.description);
  folder.save_inventory();
  has_outdated = profile.force;
  bool went_well = gather_rows(groups, inventory.hosts, profile, supplier, leader, console);
  ProfileRequest of_shares = profile;
  of_shares.distinct = distinct;
  for (const int degree : profile.degrees) {
    went_well =
        survey_share(of_shares, set_up(degree), folder, descriptions, server, leader, console) &&
        went_well;
  }
  if (!profile.degrees.empty()) count_devices(groups, descriptions, leader.hosts());

  folder.sum_up(groups, console);
  print_result(summary_table(groups, inventory, Style::of(STDOUT_FILENO)));
  if (went_well && can_be_planned(groups, setup.model.size(), console)) {
    console.note("next: shardprof plan --cluster " + folder.cluster_path().string());
    return 0;
  }
  console.note("a layer has failed, so it was not measured; fix that, and run the command again");
  return 1;
}

}  // namespace

int profile_fleet(const FleetRequest& request, Console& console) {
  const auto start = [&] { return std::make_unique<RankServer>(request, console); };
  const auto lead = [&](Leader& leader, RankServer& server, Console& lead_console) {
    bool has_outdated = false;
    try {
      return survey(request, server, leader, has_outdated, lead_console);
    } catch (const Interrupted&) {
      throw Interrupted(
          fmt::format("interrupted, or a rank has died; all that was gathered is in {}. Run the "
                      "same command again{} to resume",
                      request.folder, has_outdated ? " without --force" : ""));
    }
  };
  return run_job(start, request.profile.host.timeout_s, console, lead);
}

}  // namespace shardprof::fleet

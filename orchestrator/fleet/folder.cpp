#include "orchestrator/fleet/folder.hpp"

#include <cmath>
#include <fmt/format.h>

#include "common/hasher.hpp"
#include "orchestrator/base/terminal.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/base/yaml.hpp"
#include "orchestrator/fleet/links.hpp"
#include "orchestrator/plan/formats/pipeedge.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof::fleet {
namespace {

fs::path inventory_path(const fs::path& folder) {
  create_folder(folder);
  return folder / "hosts.yml";
}

/// A type has what the least of its hosts has.
ClusterType cluster_type(const DeviceGroup& group, const Inventory& inventory) {
  ClusterType type{group.type, Folder::results_name(group.type)};
  std::optional<double>& memory_bytes = type.resources.memory_bytes;
  std::optional<double>& bytes_per_s = type.resources.bytes_per_s;
  std::optional<double>& latency_s = type.resources.latency_s;
  if (group.devices > 1) type.resources.devices = group.devices;
  std::map<std::uint64_t, HandOver> worst;
  for (const int rank : group.ranks) {
    const HostRecord& host = inventory.hosts[rank];
    type.hosts.push_back(host.name);
    for (const HandOver& cost : host.hand_over) {
      HandOver& known = worst[cost.bytes];
      known = {cost.bytes, std::max(known.send_s, cost.send_s),
               std::max(known.receive_s, cost.receive_s)};
    }
    // Only the user knows where the other hosts' servers will listen.
    if (group.description.under_llama_cpp())
      type.rpc.emplace_back(rank == 0 ? "" : unknown_rpc_address);
    memory_bytes = std::min(host.memory_bytes, memory_bytes.value_or(unlimited));
    if (const auto end = own_end(host.name, inventory.links)) {
      bytes_per_s = std::min(end->bytes_per_s, bytes_per_s.value_or(unlimited));
      latency_s = std::max(end->latency_s, latency_s.value_or(0));
    }
  }
  type.resources.detected_bytes = memory_bytes;
  for (const auto& [bytes, cost] : worst) type.hand_over.push_back(cost);
  return type;
}

}  // namespace

bool is_whole(const DeviceGroup& group) {
  const Results* results = group.store.saved();
  return results != nullptr && std::ssize(results->layer_rows) == results->layers &&
         std::ranges::all_of(results->layer_rows,
                             [](const auto& row) { return row.second.is_finished(); });
}

Folder::Folder(fs::path path, const std::vector<fs::path>& inputs)
    : path_(std::move(path)), inventory_file_(inventory_path(path_), OutputFile::read_first) {
  for (const char* name : {"cluster.yml", "models.yml", "device_types.yml", "devices.yml"}) {
    refuse_to_overwrite("-o", path_ / name, inputs);
  }
  if (!fs::exists(inventory_file_.path())) return;
  try {
    inventory = parse_inventory(read_file(inventory_file_.path()));
  } catch (const yaml::BadValue& error) {
    throw Error(fmt::format("{} is not what a fleet's run leaves ({}); name another folder with -o",
                            inventory_path(path_).string(), error.what()));
  }
}

void Folder::save_inventory() const { inventory_file_.replace(inventory_text(inventory)); }

void Folder::sum_up(const std::vector<DeviceGroup>& groups, Console& console) {
  Cluster cluster;
  yaml::Node models = yaml::map();
  yaml::Node types = yaml::map();
  yaml::Node devices = yaml::map();
  for (const DeviceGroup& group : groups) {
    const ClusterType& type = cluster.emplace_back(cluster_type(group, inventory));
    // PipeEdge's files have no place for a cache, or for gradients.
    if (!is_whole(group) || group.description.generation || group.description.training) continue;
    if (models.items.empty()) add_model(models, *group.store.saved(), false);
    add_device_profile(types, device_type_of(type), *group.store.saved(), false);
    devices.set(type.name, yaml::list_of(type.hosts, yaml::text));
  }
  write(cluster_path().filename(), cluster_text(cluster), console);
  // An earlier run's must not stay, as they would name other types and hosts.
  if (models.items.empty() && !inventory.written.contains("models.yml")) return;
  write("models.yml", yaml::emit(models), console);
  write("device_types.yml", yaml::emit(types), console);
  write("devices.yml", yaml::emit(devices), console);
}

void Folder::write(const std::string& name, const std::string& text, Console& console) {
  const fs::path path = path_ / name;
  const OutputFile file(path, OutputFile::read_first);
  if (const std::string old = fs::exists(path) ? read_file(path) : text;
      old != text && hash_of(old) != inventory.written[name]) {
    fs::path kept;
    for (int number = 1; kept.empty() || fs::exists(kept); ++number) {
      kept = fmt::format("{}.{}", path.string(), number);
    }
    OutputFile(kept, OutputFile::read_first).replace(old);
    console.warning(fmt::format("{} was not as a fleet's run left it, so it is kept as {}",
                                path.string(), kept.string()));
  }
  file.replace(text);
  inventory.written[name] = hash_of(text);
  save_inventory();
}

std::string summary_table(const std::vector<DeviceGroup>& groups, const Inventory& inventory,
                          const Style& style) {
  Table table({{"host"},
               {"type"},
               {"rows", Look::number},
               {"all layers", Look::number},
               {"common layers", Look::number, Table::unless_empty},
               {"memory", Look::number},
               {"bandwidth", Look::number, Table::unless_empty},
               {"latency", Look::number, Table::unless_empty}});
  for (const DeviceGroup& group : groups) {
    const Results& results =
        group.store.saved() != nullptr ? *group.store.saved() : group.description;
    const std::string total = is_whole(group)
                                  ? format_seconds(sum_layers(results, {1, results.layers}).stage_s)
                                  : "incomplete";
    for (const int rank : group.ranks) {
      const HostRecord& host = inventory.hosts[rank];
      const auto is_its = [&](const auto& row) { return row.second.host == host.name; };
      const auto end = own_end(host.name, inventory.links);
      table.add({host.name, group.type,
                 std::to_string(std::ranges::count_if(results.layer_rows, is_its)), total,
                 host.common_s ? format_seconds(*host.common_s) : "",
                 format_bytes(host.memory_bytes), end ? format_bandwidth(end->bytes_per_s) : "",
                 end ? format_seconds(end->latency_s) : ""});
    }
  }
  const Results& model = groups.front().description;
  const std::string heading = fmt::format("{}: {}, {}", printable(model.model_name),
                                          counted(model.layers, "layer"), model.workload_text());
  return style.bold(heading) + "\n\n" + table.render(style);
}

}  // namespace shardprof::fleet

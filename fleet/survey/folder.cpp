#include "fleet/survey/folder.hpp"

#include <fmt/format.h>

#include <cmath>

#include "common/hasher.hpp"
#include "fleet/survey/links.hpp"
#include "orchestrator/io/document.hpp"

namespace shardprof::fleet {
namespace {

fs::path census_path(const fs::path& folder) {
  create_folder(folder);
  return folder / "hosts.yml";
}

/// A type has what the least of its hosts has.
ClusterType cluster_type(const DeviceGroup& group, const Census& census) {
  ClusterType type{group.type, Folder::results_name(group.type)};
  auto& [memory_bytes, bytes_per_s, latency_s, runtime_bytes] = type.resources;
  for (const int rank : group.ranks) {
    const HostRecord& host = census.hosts[rank];
    type.hosts.push_back(host.name);
    memory_bytes = std::min(host.memory_bytes, memory_bytes.value_or(unlimited));
    if (const auto end = own_end(host.name, census.links)) {
      bytes_per_s = std::min(end->bytes_per_s, bytes_per_s.value_or(unlimited));
      latency_s = std::max(end->latency_s, latency_s.value_or(0));
    }
  }
  return type;
}

/// A lone host has no link, which PipeEdge's files can only say with a bandwidth of 0.
DeviceType pipeedge_type(const ClusterType& type) {
  const double mbps = 8 * type.resources.bytes_per_s.value_or(0) / pipeedge_mega;
  return {type.name, std::floor(type.resources.memory_bytes.value() / pipeedge_mega),
          std::round(100 * mbps) / 100};
}

}  // namespace

bool is_whole(const DeviceGroup& group) {
  const Results* results = group.store.saved();
  return results != nullptr && std::ssize(results->layer_rows) == results->layers &&
         std::ranges::all_of(results->layer_rows,
                             [](const auto& row) { return row.second.is_finished(); });
}

Folder::Folder(fs::path path) : path_(std::move(path)), census_file_(census_path(path_)) {
  if (!fs::exists(census_file_.path())) return;
  try {
    census = parse_census(read_file(census_file_.path()));
  } catch (const yaml::BadValue& error) {
    throw Error(fmt::format("{} is not what a fleet's run leaves ({}); name another folder with -o",
                            census_path(path_).string(), error.what()));
  }
}

void Folder::save_census() const { census_file_.replace(census_text(census)); }

void Folder::sum_up(const std::vector<DeviceGroup>& groups, Console& console) {
  Cluster cluster;
  yaml::Node models = yaml::map();
  yaml::Node types = yaml::map();
  yaml::Node devices = yaml::map();
  for (const DeviceGroup& group : groups) {
    const ClusterType& type = cluster.emplace_back(cluster_type(group, census));
    if (!is_whole(group)) continue;
    if (models.items.empty()) add_model(models, *group.store.saved(), false);
    add_device_profile(types, pipeedge_type(type), *group.store.saved(), false);
    devices.set(type.name, yaml::list_of(type.hosts, yaml::text));
  }
  write(cluster_path().filename(), cluster_text(cluster), console);
  // An earlier run's must not stay, as they would name other types and hosts.
  if (models.items.empty() && !census.written.contains("models.yml")) return;
  write("models.yml", yaml::emit(models), console);
  write("device_types.yml", yaml::emit(types), console);
  write("devices.yml", yaml::emit(devices), console);
}

void Folder::write(const std::string& name, const std::string& text, Console& console) {
  const fs::path path = path_ / name;
  const OutputFile file(path);
  if (const std::string old = fs::exists(path) ? read_file(path) : text;
      old != text && hash_of(old) != census.written[name]) {
    fs::path kept;
    for (int number = 1; kept.empty() || fs::exists(kept); ++number) {
      kept = fmt::format("{}.{}", path.string(), number);
    }
    OutputFile(kept).replace(old);
    console.warning(fmt::format("{} was not as a fleet's run left it, so it is kept as {}",
                                path.string(), kept.string()));
  }
  file.replace(text);
  census.written[name] = hash_of(text);
  save_census();
}

}  // namespace shardprof::fleet

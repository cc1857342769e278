#pragma once

#include "orchestrator/base/output_file.hpp"
#include "orchestrator/fleet/gather.hpp"
#include "orchestrator/fleet/inventory.hpp"

namespace shardprof::fleet {

/// The folder that a fleet's run writes.
class Folder {
 public:
  /// Throws if it cannot be written, its hosts.yml is not ours, or one of its files is among the
  /// command's `inputs`.
  Folder(fs::path path, const std::vector<fs::path>& inputs);

  static std::string results_name(const std::string& type) { return "results-" + type + ".yml"; }
  fs::path results_path(const std::string& type) const { return path_ / results_name(type); }
  fs::path cluster_path() const { return path_ / "cluster.yml"; }

  /// As the last run left it, until it is changed.
  Inventory inventory;
  void save_inventory() const;

  /// Writes the cluster file, and PipeEdge's three with the groups whose results are whole. One
  /// that somebody else has written or changed is kept under another name.
  void sum_up(const std::vector<DeviceGroup>& groups, Console& console);

 private:
  void write(const std::string& name, const std::string& text, Console& console);

  fs::path path_;
  OutputFile inventory_file_;
};

/// Whether every layer has a finished row.
bool is_whole(const DeviceGroup& group);

/// A line for each host.
std::string summary_table(const std::vector<DeviceGroup>& groups, const Inventory& inventory,
                          const Style& style);

}  // namespace shardprof::fleet

// Sharing layers out among hosts, and saving the rows that come back.
#pragma once

#include <set>

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/fleet/inventory.hpp"
#include "orchestrator/fleet/leader.hpp"
#include "orchestrator/fleet/supplier.hpp"
#include "orchestrator/profile/profile.hpp"
#include "orchestrator/results/store.hpp"

namespace shardprof::fleet {

/// Puts what the hosts have measured into their results files.
class RowCollector {
 public:
  explicit RowCollector(Console& console) : console_(console) {}

  /// A finished row or a failure is on disk when this returns: once a rank has died, MPI may end
  /// this process inside any call, with no signal first. A row is announced only then.
  void receive(const std::string& host, ResultsStore& store, RowUpdates updates);
  /// Saves unfinished rows, but while passes are being timed on this machine only if overdue.
  void save_if_due(bool is_quiet);
  /// Runs `work`, and saves after it even if it throws.
  void saving(const std::function<void()>& work) { pacer_.saving(work); }

  bool has_failures() const { return has_failures_; }

 private:
  void save();

  Console& console_;
  std::set<ResultsStore*> changed_;
  std::set<std::pair<std::string, LayerRange>> finished_;  // by host
  bool has_failures_ = false;
  SavePacer pacer_{[this] { save(); }, SavePacer::Seconds(0)};
};

/// The hosts that share a results file.
struct DeviceGroup {
  std::string type;
  std::vector<int> ranks;
  Results description;
  ResultsStore store;
  int devices = 1;  // Each of its hosts has so many.
};

/// Shares out the layers that each group's file lacks, and saves the rows as they come, also when a
/// host fails or the run is interrupted. False if a layer has failed other than for its size.
bool gather_rows(std::vector<DeviceGroup>& groups, const std::vector<HostRecord>& hosts,
                 const ProfileRequest& profile, Supplier& supplier, Leader& leader,
                 Console& console);

}  // namespace shardprof::fleet

// What the user's own llama.cpp says of a plan without loading it: the memory that the flags take,
// and the placement that its `--fit` would choose. Both come from its program llama-fit-params.
#pragma once

#include "orchestrator/plan/workloads/llama/costs.hpp"

namespace shardprof::llama {

class DryRuns {
 public:
  /// With an `obstacle` it never asks llama.cpp.
  DryRuns(std::shared_ptr<const Cluster> cluster, std::string model, std::string obstacle);

  /// Says why llama.cpp cannot try those stages on this machine. It is empty if it can.
  std::string obstacle_to(const Stages& stages);

  /// It is empty if there is an obstacle to that host.
  std::optional<double> free_bytes_of(std::size_t host);

  /// Returns each host's memory, rounded up. It throws if llama.cpp refuses the flags, or would put
  /// a layer elsewhere.
  const Memories& memories_of(const Placement& placement, const Generation& generation);

  struct Fitted {
    std::optional<Placement> placement;  // It is empty if the profiles' rows cannot describe it.
    std::string flags;                   // These are as llama.cpp has printed them.
  };
  /// Has llama.cpp choose among those hosts, each with the memory that the plan may use. It returns
  /// nothing if llama.cpp cannot, as when a device has less memory free than that.
  std::optional<Fitted> fit(const std::vector<std::size_t>& hosts, const RunSettings& settings,
                            const Generation& generation);

 private:
  struct Report {
    Memories memories;
    std::vector<std::size_t> layer_hosts;
  };
  std::string run(std::vector<std::string> flags, double timeout_s) const;
  Report report_on(const std::vector<std::string>& flags, const Devices& devices) const;
  std::string obstacle_to_model() const;
  /// It is empty if llama.cpp has no such device here, or its server does not answer.
  std::optional<double> listed_free_bytes(std::size_t host);

  std::shared_ptr<const Cluster> cluster_;
  std::string model_;
  std::optional<std::string> obstacle_;
  std::map<std::string, std::string> listings_;  // The key is a server's address, or empty.
  std::map<std::vector<std::string>, Memories> memories_;
};

/// Returns the most by which `DryRuns::memories_of` overstates each device's memory.
double allowance_bytes(const Cluster& cluster, const Placement& placement);

/// Returns the hosts that llama.cpp would use by itself, in its order: the servers come first.
std::vector<std::size_t> default_hosts(const Cluster& cluster);

/// Follows the outline of `--fit`, for when llama.cpp cannot be asked. The devices share as many
/// layers as fit, in proportion to their memory, and then take the experts that they have room for.
Placement imitate_fit(const Cluster& cluster, const RunSettings& settings,
                      const Generation& generation);

}  // namespace shardprof::llama

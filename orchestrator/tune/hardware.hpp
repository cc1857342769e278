// What `tune` is asked, and the devices that it finds to answer with.
#pragma once

#include "orchestrator/plan/scenario.hpp"
#include "orchestrator/profile/host.hpp"

namespace shardprof {

struct TuneRequest {
  std::vector<std::string> models;
  GenerationRequest generation;
  HostRequest host;                  // Its device is not used.
  std::vector<std::string> devices;  // Unless it is empty, only these count beside the CPU.
  std::vector<std::string> servers;
  std::optional<double> memory_bytes;  // This is the CPU's.
  std::optional<double> reserve_bytes;
  double least_tokens_per_s = 10;
  std::optional<int> iterations;
  bool has_projector = true;
  bool force = false;
  bool verifies = false;
  std::optional<fs::path> output;
  std::string consumer;  // The answer is printed in this one's format, unless it is empty.
};

struct FoundDevice {
  std::string name;  // It is "cpu", the runtime's name for a GPU, or a server's address.
  std::string description;
  HostRequest host;
  /// This hashes all about the device, the runtime and the settings that decides a profile's times.
  std::string key;
  Resources resources;  // They are as of now.

  bool is_server() const { return is_rpc_address(name) && host.device == "RPC0"; }
  ClusterType type_with(const fs::path& results) const;
};

/// The CPU comes first, and the servers last.
std::vector<FoundDevice> find_llama_devices(const TuneRequest& request, Console& console);

/// The CPU comes last.
std::vector<FoundDevice> find_torch_devices(const TuneRequest& request, Console& console);

/// Writes a cluster file into the folder, beside copies of the results that it names.
void write_cluster_folder(Cluster cluster, const fs::path& folder);

}  // namespace shardprof

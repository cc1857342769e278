// Getting the model to the ranks: rank 0's side, and theirs.
#pragma once

#include "orchestrator/fleet/protocol.hpp"
#include "orchestrator/profile/setup.hpp"

namespace shardprof::fleet {

class Leader;

/// Gives each rank only the layers that it will run.
class LayerSender {
 public:
  /// `spawner` is on this host.
  LayerSender(const ProfileSetup& setup, Leader& leader, Spawner& spawner, Console& console)
      : setup_(setup), leader_(leader), spawner_(spawner), console_(console) {}

  /// By rank. It sends the files that a rank lacks; those of earlier calls stay.
  void send_layers(const std::map<int, std::set<int>>& layers);
  void send_inputs(int rank, int layer, const Bundle& inputs);

 private:
  const rpc::FileEntry& entry_of(const std::string& name);
  rpc::ModelFiles offer_to(int rank);
  void serve(const std::vector<int>& ranks);
  void send_file(const rpc::FileEntry& entry, const std::vector<int>& ranks);

  const ProfileSetup& setup_;
  Leader& leader_;
  Spawner& spawner_;
  Console& console_;
  std::map<int, std::set<int>> layers_;  // by rank
  std::map<std::string, rpc::FileEntry> entries_;
};

/// The model on this host. Files that it lacks go into its cache, each under its name only once its
/// hash is right.
class LayerInbox {
 public:
  /// `host` tells its unfinished file from those of hosts that share the cache.
  rpc::MissingFiles consider(const rpc::ModelFiles& offer, const std::string& host);
  void take(const rpc::FileChunk& chunk);
  void take(const rpc::LayerInputs& inputs);

  /// Its description has only the workloads.
  const ProfileSetup& setup() const { return setup_; }

 private:
  std::vector<rpc::FileEntry> files_;
  fs::path unfinished_;
  UniqueFd writing_;
  ProfileSetup setup_;
};

}  // namespace shardprof::fleet

// Getting the model to the ranks: rank 0's side, and theirs.
#pragma once

#include "orchestrator/fleet/protocol.hpp"
#include "orchestrator/profile/setup.hpp"

namespace shardprof::fleet {

class Leader;

/// Gives those ranks the layer files that they lack, and the model's inputs.
void share_model(const ProfileSetup& setup, const std::vector<int>& ranks, Leader& leader,
                 Console& console);

/// The model on this host. Files that it lacks go into its cache, each under its name only once its
/// hash is right.
class LayerInbox {
 public:
  /// `host` tells its unfinished file from those of hosts that share the cache.
  rpc::MissingFiles consider(const rpc::ModelFiles& offer, const std::string& host);
  void take(const rpc::FileChunk& chunk);
  void open(const rpc::ModelInputs& inputs);

  /// Its description has only the batch size.
  const ProfileSetup& setup() const { return setup_; }

 private:
  rpc::MissingFiles missing_in(const fs::path& folder) const;

  std::vector<rpc::FileEntry> files_;
  fs::path folder_;
  fs::path unfinished_;
  UniqueFd writing_;
  ProfileSetup setup_;
};

}  // namespace shardprof::fleet

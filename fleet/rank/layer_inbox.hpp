#pragma once

#include "fleet/net/letters.hpp"
#include "orchestrator/commands/profile_setup.hpp"

namespace shardprof::fleet {

/// The model on this host. Files that it lacks go into its cache, each under its name only once its
/// hash is right.
class LayerInbox {
 public:
  /// `host` tells its unfinished file from those of hosts that share the cache.
  letter::Lacking consider(const letter::Offer& offer, const std::string& host);
  void take(const letter::Piece& piece);
  void open(const letter::ModelInputs& inputs);

  /// Its description has only the batch size.
  const ProfileSetup& setup() const { return setup_; }

 private:
  letter::Lacking lacking_in(const fs::path& folder) const;

  std::vector<letter::FileEntry> files_;
  fs::path folder_;
  fs::path unfinished_;
  UniqueFd writing_;
  ProfileSetup setup_;
};

}  // namespace shardprof::fleet

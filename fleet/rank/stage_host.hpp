#pragma once

#include "fleet/net/letters.hpp"
#include "fleet/net/world.hpp"
#include "fleet/rank/uplink.hpp"
#include "orchestrator/commands/profile_setup.hpp"

namespace shardprof::fleet {

/// Runs one stage of a pipeline on this host.
class StageHost {
 public:
  /// Starts the workers, so it belongs before the `World`.
  StageHost(double timeout_s, Uplink& uplink);

  /// For short questions; the stage's own worker is started anew, so that its memory is its own.
  Spawner& spawner() { return spawner_; }

  letter::TakenDevice load(const letter::LoadStage& request, const ProfileSetup& setup);
  msg::Streamed run(const letter::RunStage& request, const World& world, Console& console);
  /// As the last stage. Layers of stages on another kind of device run on this one's.
  std::string check(letter::CheckOutputs request, const ProfileSetup& setup);

 private:
  Channel connect(msg::Side side);

  double timeout_s_;
  Uplink& uplink_;
  Spawner spawner_;
  std::unique_ptr<Worker> worker_;
  PlacedStage stage_;
};

}  // namespace shardprof::fleet

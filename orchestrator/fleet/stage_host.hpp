#pragma once

#include "orchestrator/fleet/protocol.hpp"
#include "orchestrator/fleet/world.hpp"
#include "orchestrator/profile/setup.hpp"

namespace shardprof::fleet {

/// Runs one stage of a pipeline on this host.
class StageHost {
 public:
  /// Starts the workers, so it belongs before the `World`.
  StageHost(double timeout_s, LeaderHooks& hooks, Console& console);

  /// For short questions; the stage's own worker is started anew, so that its memory is its own.
  Spawner& spawner() { return spawner_; }

  rpc::TakenDevice load(const rpc::LoadStage& request, const ProfileSetup& setup);
  msg::Streamed run(const rpc::RunStage& request, const World& world, Console& console);
  /// Runs this stage's part of the unsplit chain, and ends its worker.
  rpc::Chained check(const rpc::CheckOutputs& request, const ProfileSetup& setup);

 private:
  Channel connect(msg::Side side);

  double timeout_s_;
  LeaderHooks& hooks_;
  Spawner spawner_;
  std::unique_ptr<Worker> worker_;
  PlacedStage stage_;
  msg::Stream stream_;
};

}  // namespace shardprof::fleet

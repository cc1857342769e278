#pragma once

#include "orchestrator/fleet/protocol.hpp"
#include "orchestrator/fleet/world.hpp"
#include "orchestrator/profile/setup.hpp"

namespace shardprof::fleet {

/// Runs this host's stage of a pipeline, or of each of several that take turns.
class StageHost {
 public:
  /// Starts the workers, so it belongs before the `World`.
  StageHost(double timeout_s, LeaderHooks& hooks, Console& console);

  /// For short questions; the stage's own worker is started anew, so that its memory is its own.
  Spawner& spawner() { return spawner_; }

  rpc::TakenDevice load(const rpc::LoadStage& request, const ProfileSetup& setup);
  msg::StreamedStages run(const rpc::RunStage& request, const World& world, Console& console);
  msg::Seconds time_reference(const rpc::TimeReference& request);
  /// Runs this stage's part of the unsplit chain, and ends all workers.
  rpc::Chained check(const rpc::CheckOutputs& request, const ProfileSetup& setup);

 private:
  struct Loaded {
    std::unique_ptr<Worker> worker;
    PlacedStage stage;
    msg::Stream stream;
  };

  double timeout_s_;
  LeaderHooks& hooks_;
  Spawner spawner_;
  std::unique_ptr<Worker> first_worker_;
  std::map<int, Loaded> pipelines_;
};

}  // namespace shardprof::fleet

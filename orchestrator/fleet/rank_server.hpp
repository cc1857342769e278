#pragma once

#include "orchestrator/fleet/fleet.hpp"
#include "orchestrator/fleet/share_model.hpp"
#include "orchestrator/fleet/stage_host.hpp"
#include "orchestrator/profile/host.hpp"

namespace shardprof::fleet {

/// Does on its host what rank 0 asks. Every rank has one, rank 0 too.
class RankServer {
 public:
  /// Each takes its CPUs and starts its workers, so it belongs before the `World`. `console` is for
  /// messages about this host.
  RankServer(const FleetRequest& request, Console& console);
  RankServer(const VerifyRequest& request, const RankOptions& rank, Console& console);

  LeaderHooks& hooks() { return hooks_; }
  ProfileHost& profiler();
  Results describe() { return profiler().describe(profile_.rule, profile_.labels); }
  Spawner& spawner() { return profiler_ ? profiler_->spawner() : stage_->spawner(); }

  /// An error becomes `Failed`. Throws `Cancelled` or `Interrupted`.
  RankMessage answer(const RankMessage& request, const World& world);

 private:
  RankMessage reply_to(const rpc::Introduce& request);
  RankMessage reply_to(const rpc::Name& request);
  RankMessage reply_to(const rpc::ModelFiles& request);
  RankMessage reply_to(const rpc::FileChunk& request);
  RankMessage reply_to(const rpc::LayerInputs& request);
  RankMessage reply_to(const rpc::Describe& request);
  RankMessage reply_to(const rpc::ProbeLink& request);
  RankMessage reply_to(const rpc::Measure& request);
  RankMessage reply_to(const rpc::TimeCollectives& request);
  RankMessage reply_to(const rpc::LoadStage& request);
  RankMessage reply_to(const rpc::RunStage& request);
  RankMessage reply_to(const rpc::TimeReference& request);
  RankMessage reply_to(const rpc::CheckOutputs& request);
  template <typename Reply>
  RankMessage reply_to(const Reply& /*message*/) {
    throw Error("it was sent a message that is not a request");
  }

  StageHost& stage();

  Console& console_;
  LeaderHooks hooks_;
  rpc::Introduction introduction_;
  std::string host_;
  const World* world_ = nullptr;
  LayerInbox inbox_;
  ProfileRequest profile_;
  std::optional<ProfileHost> profiler_;
  std::optional<StageHost> stage_;
};

}  // namespace shardprof::fleet

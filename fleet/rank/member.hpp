#pragma once

#include "fleet/rank/layer_inbox.hpp"
#include "fleet/rank/stage_host.hpp"
#include "orchestrator/commands/profile_host.hpp"

namespace shardprof::fleet {

/// Does on its host what rank 0 asks. Every rank has one, rank 0 too.
class Member {
 public:
  /// Each takes its CPUs and starts its workers, so it belongs before the `World`. `console` is for
  /// messages about this host.
  Member(const FleetCommand& command, Console& console);
  Member(const VerifyCommand& command, Console& console);

  Uplink& uplink() { return uplink_; }
  ProfileHost& profiler();
  Spawner& spawner() { return profiler_ ? profiler_->spawner() : stage_->spawner(); }

  /// An error becomes `Failed`. Throws `Dismissed` or `Interrupted`.
  Letter answer(const Letter& request, const World& world);

 private:
  Letter reply_to(const letter::Introduce& request);
  Letter reply_to(const letter::Name& request);
  Letter reply_to(const letter::Offer& request);
  Letter reply_to(const letter::Piece& request);
  Letter reply_to(const letter::ModelInputs& request);
  Letter reply_to(const letter::Describe& request);
  Letter reply_to(const letter::ProbeLink& request);
  Letter reply_to(const letter::Measure& request);
  Letter reply_to(const letter::LoadStage& request);
  Letter reply_to(const letter::RunStage& request);
  Letter reply_to(const letter::CheckOutputs& request);
  template <typename Reply>
  Letter reply_to(const Reply& /*letter*/) {
    throw Error("it was sent a letter that is not a request");
  }

  StageHost& stage();

  Console& console_;
  Uplink uplink_;
  letter::Introduction introduction_;
  std::string host_;
  const World* world_ = nullptr;
  LayerInbox inbox_;
  ProfileCommand command_;
  std::optional<ProfileHost> profiler_;
  std::optional<StageHost> stage_;
};

}  // namespace shardprof::fleet

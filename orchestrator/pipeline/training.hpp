// How the driver checks the first step of stages that train.
#pragma once

#include "orchestrator/pipeline/transport.hpp"

namespace shardprof {

/// The stages' first step beside the unsplit model's.
struct GradientCheck {
  double loss = 0;
  double unsplit_loss = 0;
  double norm = 0;         // of all the stages' gradients, with each tied weight's once
  double most_error = 0;   // of a weight's digest, as a share of its largest sum
  std::string difference;  // empty if there is none
};

/// `tolerance` is on `most_error`, and on the loss.
GradientCheck compare_first_steps(const std::vector<msg::FirstStep>& stages,
                                  const msg::FirstStep& unsplit, double tolerance);

/// Has a new worker on this machine take that step. It holds the whole model if that fits, and else
/// a layer at a time.
GradientCheck check_first_step(const Scenario& scenario, const ProfileSetup& setup,
                               const std::vector<PlacedStage>& stages, const msg::Train& train,
                               const std::vector<msg::Streamed>& run, Spawner& spawner);

}  // namespace shardprof

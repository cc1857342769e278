// The trial: after a sweep, the layers run as a pipeline would run them, to correct its rows.
//
// It sets stages against their single layers, and stages that work at once against the same stages
// in turn. Each round runs all three, so that a change in the machine's speed falls on them alike.
// The results keep the raw samples, so that another estimator can be tried on an old profile.
#pragma once

#include "orchestrator/profile/host.hpp"
#include "orchestrator/results/store.hpp"

namespace shardprof {

/// Returns so many ranges of layers with those times, which take about equally long. There must be
/// as many layers.
std::vector<LayerRange> equal_parts(const std::vector<double>& times, int count);

/// Times the reference about once a second, so that `verify` can tell whether the machine's speed
/// has changed since a sweep.
class ReferenceTimer {
 public:
  explicit ReferenceTimer(Spawner& spawner) : spawner_(spawner) {}

  /// Call it while no other worker runs.
  void time_if_due();
  /// Ends its worker, and returns the usual time if it has any.
  std::optional<double> finish();

 private:
  Spawner& spawner_;
  std::unique_ptr<Worker> worker_;
  std::chrono::steady_clock::time_point due_;
  std::vector<double> times_s_;
};

/// Whether the trial's stages fit beside the workers that have measured those results.
bool has_room_beside_sweep(const Results& results, const Budget& budget);

/// Whether the file has every layer, and lacks something that a trial would add.
bool lacks_trial(const Results& results);

/// Runs the stages of results that have every layer. `layers` are the workers that measured those,
/// if they are still alive. If a worker fails, it warns and returns no samples.
std::optional<std::vector<TrialSamples>> sample_trial(const ProfileSetup& setup,
                                                      const Results& results,
                                                      const std::vector<RangeWorker*>& layers,
                                                      ProfileHost& host, Console& console);

using TakeTrial = std::function<std::optional<std::vector<TrialSamples>>()>;

/// For a store of which `lacks_trial` is true. It times the hand-overs, and gives the rows their
/// factors from what `samples` returns. If a worker fails, it warns and leaves the rows as they
/// are.
void add_trial(const TakeTrial& samples, ProfileHost& host, ResultsStore& store, Console& console);

}  // namespace shardprof

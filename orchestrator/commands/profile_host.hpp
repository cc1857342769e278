#pragma once

#include "orchestrator/commands/profile_platform.hpp"
#include "orchestrator/commands/profile_setup.hpp"
#include "orchestrator/sweep/recorder.hpp"
#include "orchestrator/system/disturbances.hpp"

namespace shardprof {

/// This machine, with its primed worker, ready to run sweeps.
class ProfileHost {
 public:
  /// Throws, with the reason, if the device cannot be used. `while_waiting` is called about ten
  /// times a second while a worker is at work.
  ProfileHost(
      const ProfileCommand& command, Console& console,
      const std::function<void()>& while_waiting = [] {});

  Spawner& spawner() { return spawner_; }
  const Platform& platform() const { return platform_; }
  /// All of a results file's description that does not depend on the model.
  Results describe() const { return describe_platform(platform_, command_); }
  ProcessExecutor executor_for(const LayerFolder& model, SweepLog& log);

  struct Outcome {
    int failures = 0;
    std::vector<std::string> disturbances;
  };
  /// `hooks` need not say how to make a row.
  Outcome sweep(std::vector<Job>& jobs, const StoppingRule& rule, const ProfileSetup& setup,
                Executor& executor, Recorder::Hooks hooks, Progress::Lines lines);

 private:
  const ProfileCommand& command_;
  Console& console_;
  Recorder* recorder_ = nullptr;
  Spawner spawner_;
  Platform platform_;
};

}  // namespace shardprof

// What `profile` runs on, and how a results file describes that.
#pragma once

#include "common/gpu_monitor.hpp"
#include "orchestrator/base/disturbances.hpp"
#include "orchestrator/base/machine.hpp"
#include "orchestrator/profile/distinct.hpp"
#include "orchestrator/profile/process_executor.hpp"
#include "orchestrator/profile/recorder.hpp"
#include "orchestrator/profile/setup.hpp"

namespace shardprof {

constexpr double default_timeout_s = 1800;

/// How this machine is to run workers.
struct HostRequest {
  std::string device = "cpu";
  msg::Setup setup;  // with no threads, it chooses them
  std::optional<Cpus> cpus;
  std::optional<std::uint64_t> memory_budget_bytes;
  std::optional<std::uint64_t> device_budget_bytes;
  double timeout_s = default_timeout_s;
  Spawn spawn = Spawn::fork;
};

using Labels = std::vector<std::pair<std::string, std::string>>;

struct Platform {
  msg::RuntimeInfo runtime;
  /// What each worker takes on an accelerator beside its tensors, if that could be measured.
  std::optional<std::uint64_t> context_bytes;
  /// On the CPU: the resident memory of one of the sweep's workers, with no model.
  std::optional<std::uint64_t> idle_worker_bytes;
  bool exclusive = false;  // the device refuses a second process
  Budget budget;

  std::uint64_t budgeted_context_bytes() const;
  /// Of the accelerator. Throws `Error`, with the reason.
  GpuMonitor gpu_monitor() const;
};

/// This machine, with its primed worker, ready to run sweeps.
class ProfileHost {
 public:
  /// Throws, with the reason, if the device cannot be used. `while_waiting` is called about ten
  /// times a second while a worker is at work.
  ProfileHost(
      const HostRequest& request, Console& console,
      const std::function<void()>& while_waiting = [] {});

  Spawner& spawner() { return spawner_; }
  const HostRequest& request() const { return request_; }
  const Platform& platform() const { return platform_; }
  /// All of a results file's description that does not depend on the model.
  Results describe(const StoppingRule& rule, const Labels& labels) const;
  /// From now on its workers can run that model, and the platform is theirs.
  void take_on(const LayerFolder& model);
  ProcessExecutor executor_for(const LayerFolder& model, SweepLog& log);
  LayerClasses find_classes(const ProfileSetup& setup);

  struct Outcome {
    int failures = 0;
    std::vector<std::string> disturbances;
  };
  /// `hooks` need not say how to make a row, nor `settings` how large the caches are.
  Outcome sweep(std::vector<Job>& jobs, SweepSettings settings, const ProfileSetup& setup,
                SweepLog& log, Recorder::Hooks hooks, Progress::Lines lines);

 private:
  std::unique_ptr<Executor> sweep_executor(const LayerFolder& model, const std::vector<Job>& jobs,
                                           const SweepSettings& settings, SweepLog& log);

  HostRequest request_;
  Console& console_;
  Recorder* recorder_ = nullptr;
  Spawner spawner_;
  Platform platform_;
};

}  // namespace shardprof

// What `profile` runs on, and how a results file describes that.
#pragma once

#include "common/gpu_monitor.hpp"
#include "orchestrator/commands/commands.hpp"
#include "orchestrator/sweep/budget.hpp"

namespace shardprof {

struct Platform {
  msg::Runtime runtime;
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

/// For `msg::Setup`.
int choose_threads(const ProfileCommand& command);

/// Throws, with the reason, if the device cannot be used.
Platform find_platform(const ProfileCommand& command, Spawner& spawner);

/// Results with only `system`, `runtime`, the labels, and the settings apart from the model.
Results describe_platform(const Platform& platform, const ProfileCommand& command);

}  // namespace shardprof

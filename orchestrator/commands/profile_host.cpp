#include "orchestrator/commands/profile_host.hpp"

#include "orchestrator/sweep/job_row.hpp"

namespace shardprof {
namespace {

std::optional<GpuMonitor> gpu_of(const Platform& platform) {
  try {
    return platform.runtime.accelerator ? std::optional(platform.gpu_monitor()) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // there is no NVML
  }
}

}  // namespace

ProfileHost::ProfileHost(const ProfileCommand& command, Console& console,
                         const std::function<void()>& while_waiting)
    : command_(command),
      console_(console),
      spawner_({.spawn = command.spawn,
                .setup = {choose_threads(command), command.libraries},
                .patience = {std::chrono::duration<double>(command.timeout_s),
                             [this, while_waiting] {
                               if (recorder_ != nullptr) recorder_->save_if_overdue();
                               while_waiting();
                             }}}),
      platform_(find_platform(command, spawner_)) {}

ProcessExecutor ProfileHost::executor_for(const LayerFolder& model, SweepLog& log) {
  return {spawner_, model, platform_.runtime.device, platform_.budgeted_context_bytes(), log};
}

ProfileHost::Outcome ProfileHost::sweep(std::vector<Job>& jobs, const StoppingRule& rule,
                                        const ProfileSetup& setup, Executor& executor,
                                        Recorder::Hooks hooks, Progress::Lines lines) {
  hooks.make_row = [&](const Job& job) {
    return row_of(job, setup.model, setup.description.batch_size, rule,
                  platform_.idle_worker_bytes);
  };
  Progress progress(jobs, rule, console_, lines);
  Recorder recorder(std::move(hooks), progress, console_);
  const Cpus cpus = allowed_cpus();
  const Activity before = read_activity(cpus, spawner_.parents());
  const std::optional<GpuMonitor> gpu = gpu_of(platform_);
  const std::optional<double> hot_s = gpu ? gpu->seconds_too_hot() : std::nullopt;
  recorder.record([&] {
    recorder_ = &recorder;
    try {
      run_sweep(jobs, setup.inputs, {rule, platform_.budget}, executor, recorder);
    } catch (...) {
      recorder_ = nullptr;
      throw;
    }
    recorder_ = nullptr;
  });
  Outcome outcome{recorder.failures(),
                  disturbances(before, read_activity(cpus, spawner_.parents()),
                               static_cast<int>(cpus.size()), platform_.runtime.threads)};
  if (gpu && (gpu->is_too_hot() || (hot_s && gpu->seconds_too_hot() > hot_s))) {
    outcome.disturbances.emplace_back(
        "the GPU lowered its frequency because it was hot. Unless it does so in service too, cool "
        "it and measure again with --force");
  }
  return outcome;
}

}  // namespace shardprof

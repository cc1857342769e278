#include <fmt/format.h>

#include <algorithm>

#include "orchestrator/commands/profile_setup.hpp"
#include "orchestrator/process/signals.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/sweep/job_row.hpp"
#include "orchestrator/sweep/process_executor.hpp"
#include "orchestrator/sweep/recorder.hpp"

namespace shardprof {
namespace {

void report_blocked(const std::vector<Job>& jobs, Console& console) {
  const auto first = std::ranges::find(jobs, Job::State::blocked, &Job::state);
  if (first == jobs.end()) return;
  console.note(
      fmt::format("from layer {0} on nothing was measured, for lack of an input; to go on "
                  "from there, add -l {0} and its shapes with -s",
                  first->range.first));
}

/// Saves what the sweep has measured, however it ends.
template <typename Sweep>
void run_and_save(const Sweep& sweep, Recorder& recorder, const ProfileCommand& command) {
  try {
    sweep();
  } catch (const Interrupted&) {
    recorder.save();
    throw Interrupted(fmt::format(
        "interrupted; what was measured is in {}. Run the same command again{} to resume",
        command.results, command.force ? " without --force" : ""));
  } catch (...) {
    recorder.save();
    throw;
  }
  recorder.save();
}

}  // namespace

int run(const ProfileCommand& command, Console& console) {
  catch_signals();
  ResultsStore store(command.results);
  const auto earlier = [&] { return store.saved() ? &*store.saved() : nullptr; };
  std::function<void()> while_waiting = [] {};
  Spawner spawner(
      {.spawn = command.spawn,
       .setup = {command.threads, command.libraries},
       .patience = {std::chrono::duration<double>(command.timeout_s), [&] { while_waiting(); }}});
  ProfileSetup setup = set_up_profile(command, earlier(), spawner, console);
  store.begin(setup.description, command.force);

  std::vector<Job> jobs =
      plan_jobs(command.modes, setup.layers, command.force ? nullptr : earlier());
  const SweepSettings settings = sweep_settings(command);
  Progress progress(jobs, settings, console);
  Recorder recorder(
      store,
      [&](const Job& job) {
        return row_of(job, setup.model, command.batch_size, command.iterations);
      },
      progress, console);
  while_waiting = [&] { recorder.save_if_overdue(); };
  ProcessExecutor executor(spawner, setup.model, setup.device);
  run_and_save(
      [&] {
        run_sweep(jobs, setup.input_layer, std::move(setup.inputs), settings, executor, recorder);
      },
      recorder, command);

  console.clear_status();
  if (jobs.empty()) {
    console.note(fmt::format("{} is already complete for {}; --force measures again",
                             command.results, to_string(setup.layers)));
  }
  print_result(results_table(store.saved().value(), Style::of(STDOUT_FILENO)));
  report_blocked(jobs, console);
  return recorder.failures() == 0 ? 0 : 1;
}

}  // namespace shardprof

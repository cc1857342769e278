#include <fmt/format.h>

#include "orchestrator/commands/profile_checks.hpp"
#include "orchestrator/commands/profile_setup.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/sweep/job_row.hpp"
#include "orchestrator/sweep/process_executor.hpp"
#include "orchestrator/sweep/recorder.hpp"

namespace shardprof {
namespace {

void outdate_rows_of(const std::vector<Job>& jobs, ResultsStore& store) {
  std::set<LayerRange> layers;
  std::set<LayerRange> ranges;
  for (const Job& job : jobs) {
    if (job.as_layer) layers.insert(job.range);
    if (job.as_range) ranges.insert(job.range);
  }
  store.outdate(layers, ranges);
}

/// `outdated` is set once the file has the rows that --force replaces marked as such.
int profile(const ProfileCommand& command, Console& console, bool& outdated) {
  ResultsStore store(command.results);
  std::function<void()> while_waiting = [] {};
  Spawner spawner(
      {.spawn = command.spawn,
       .setup = {command.threads, command.libraries},
       .patience = {std::chrono::duration<double>(command.timeout_s), [&] { while_waiting(); }}});
  ProfileSetup setup = set_up_profile(command, store.saved(), spawner, console);
  store.begin(setup.description);

  std::vector<Job> jobs =
      plan_jobs(command.modes, setup.layers, command.force ? nullptr : store.saved());
  check_jobs(jobs, command, setup.description, store.saved(), console);
  if (command.force) outdate_rows_of(jobs, store);
  outdated = command.force;
  const SweepSettings settings = sweep_settings(command);
  Progress progress(jobs, settings, console);
  Recorder recorder(
      store,
      [&](const Job& job) {
        return row_of(job, setup.model, setup.description.batch_size, command.iterations);
      },
      progress, console);
  while_waiting = [&] { recorder.save_if_overdue(); };
  ProcessExecutor executor(spawner, setup.model, setup.device);
  try {
    run_sweep(jobs, std::move(setup.inputs), settings, executor, recorder);
  } catch (...) {
    recorder.save();
    throw;
  }
  recorder.save();

  console.clear_status();
  if (jobs.empty()) {
    console.note(fmt::format("{} is already complete for {}; --force measures again",
                             command.results, to_string(setup.layers)));
  }
  print_result(results_table(*store.saved(), Style::of(STDOUT_FILENO)));
  remark_on_jobs(jobs, console);
  return recorder.failures() == 0 ? 0 : 1;
}

}  // namespace

int run(const ProfileCommand& command, Console& console) {
  catch_signals();
  bool outdated = false;
  try {
    return profile(command, console, outdated);
  } catch (const Interrupted&) {
    const bool has_file = fs::exists(command.results);
    throw Interrupted(fmt::format(
        "interrupted; {}. Run the same command again{} to resume",
        has_file ? "all that was measured is in " + command.results : "nothing was measured yet",
        outdated ? " without --force" : ""));
  }
}

}  // namespace shardprof

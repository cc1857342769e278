#include <fmt/format.h>

#include <algorithm>

#include "orchestrator/commands/profile_setup.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/sweep/job_row.hpp"
#include "orchestrator/sweep/process_executor.hpp"
#include "orchestrator/sweep/recorder.hpp"

namespace shardprof {
namespace {

void report_blocked(const std::vector<Job>& jobs, Console& console) {
  const auto first = std::ranges::find(jobs, Job::State::blocked, &Job::state);
  if (first == jobs.end()) return;
  console.note(
      fmt::format("from layer {0} on nothing was measured, for lack of an input. Fix the "
                  "failure, or to go on past it add -l {0} and that layer's shapes with -s",
                  first->range.first));
}

void warn_of_short_layers(const std::vector<Job>& jobs, Console& console) {
  // Ten times the most that a pass was seen to pay for starting in a process just woken.
  constexpr double short_s = 0.001;
  double total_s = 0;
  int layers = 0;
  for (const Job& job : jobs) {
    if (!job.as_layer || job.state != Job::State::done) continue;
    total_s += summarise(job.samples_s).p50;
    ++layers;
  }
  if (layers < 2 || total_s >= layers * short_s) return;
  console.warning(
      "layers this short each include up to 0.1 ms for starting cold, so their sum "
      "overstates a range; raise -b, or measure it with --mode range");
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
        return row_of(job, setup.model, setup.description.batch_size, command.iterations);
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
  warn_of_short_layers(jobs, console);
  report_blocked(jobs, console);
  return recorder.failures() == 0 ? 0 : 1;
}

}  // namespace shardprof

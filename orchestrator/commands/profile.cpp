#include <fmt/format.h>

#include <algorithm>

#include "common/limits.hpp"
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

void check_sample_count(const std::vector<Job>& jobs, const ProfileCommand& command,
                        const Results* earlier) {
  std::uint64_t samples = 0;
  for (const Job& job : jobs) {
    samples += std::uint64_t{job.as_layer && job.as_range ? 2U : 1U} * command.iterations;
  }
  if (earlier != nullptr && !command.force) {
    for (const Rows* rows : {&earlier->layer_rows, &earlier->range_rows}) {
      for (const auto& [range, row] : *rows) samples += row.complete ? row.samples_s.size() : 0;
    }
  }
  if (samples <= limits::samples) return;
  throw UsageError(fmt::format("{} would hold {} samples, more than the limit of {}; lower -i",
                               command.results, samples, limits::samples));
}

void warn_of_other_libtorch(const Results& now, const Results* earlier, Console& console) {
  const std::string& ours = now.system.at("libtorch").scalar;
  const std::string theirs = earlier != nullptr ? earlier->system.text_or("libtorch", ours) : ours;
  if (theirs == ours) return;
  console.warning(
      fmt::format("the file's rows were measured with LibTorch {}, and this is {}; for "
                  "comparable times, name another file with -o",
                  theirs, ours));
}

int profile(const ProfileCommand& command, Console& console) {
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
  check_sample_count(jobs, command, earlier());
  if (!jobs.empty()) warn_of_other_libtorch(setup.description, earlier(), console);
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
    run_sweep(jobs, setup.input_layer, std::move(setup.inputs), settings, executor, recorder);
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
  print_result(results_table(store.saved().value(), Style::of(STDOUT_FILENO)));
  warn_of_short_layers(jobs, console);
  report_blocked(jobs, console);
  return recorder.failures() == 0 ? 0 : 1;
}

}  // namespace

int run(const ProfileCommand& command, Console& console) {
  catch_signals();
  try {
    return profile(command, console);
  } catch (const Interrupted&) {
    throw Interrupted(fmt::format(
        "interrupted; all that was measured is in {}. Run the same command again{} to resume",
        command.results, command.force ? " without --force" : ""));
  }
}

}  // namespace shardprof

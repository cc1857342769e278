#include <fmt/format.h>

#include <list>

#include "common/text.hpp"
#include "orchestrator/commands/profile_checks.hpp"
#include "orchestrator/commands/profile_platform.hpp"
#include "orchestrator/commands/profile_remarks.hpp"
#include "orchestrator/commands/profile_setup.hpp"
#include "orchestrator/commands/profile_watch.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/sweep/job_row.hpp"
#include "orchestrator/sweep/process_executor.hpp"
#include "orchestrator/sweep/recorder.hpp"
#include "orchestrator/system/disturbances.hpp"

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

/// With several batch sizes, results.yml becomes results-b4.yml.
fs::path path_for(fs::path path, const ProfileCommand& command, std::optional<int> batch_size) {
  if (command.batch_sizes.size() < 2 || !path.has_filename()) return path;
  return path.replace_filename(
      fmt::format("{}-b{}{}", path.stem().string(), *batch_size, path.extension().string()));
}

/// The sweep at one batch size.
struct Run {
  std::optional<int> batch_size;
  ResultsStore store;
  std::optional<OutputFile> trace;
  bool outdated = false;  // the file has the rows that --force replaces marked as such
};

class Profiler {
 public:
  Profiler(const ProfileCommand& command, Console& console)
      : command_(command),
        console_(console),
        spawner_({.spawn = command.spawn,
                  .setup = {choose_threads(command), command.libraries},
                  .patience = {std::chrono::duration<double>(command.timeout_s),
                               [this] {
                                 if (recorder_ != nullptr) recorder_->save_if_overdue();
                               }}}),
        platform_(find_platform(command, spawner_)) {}

  /// False if a layer failed.
  bool measure(Run& run) {
    ResultsStore& store = run.store;
    ProfileSetup setup =
        set_up_profile(command_, run.batch_size, describe_platform(platform_, command_),
                       store.saved(), spawner_, console_);
    store.begin(setup.description);
    std::vector<Job> jobs =
        plan_jobs(command_.modes, setup.layers, command_.force ? nullptr : store.saved());
    const StoppingRule rule = rule_within_limits(jobs, command_, store);
    check_jobs(jobs, command_, setup.description, store.saved(), console_);
    if (command_.force) outdate_rows_of(jobs, store);
    run.outdated = command_.force;

    Watch watch(command_, platform_, console_);
    ProcessExecutor executor(spawner_, setup.model, platform_.runtime.device,
                             platform_.budgeted_context_bytes(), watch.log());
    RowExtras extras(command_.extras, plan_jobs(command_.modes, setup.layers, nullptr), store,
                     console_);
    const Cpus cpus = allowed_cpus();
    const Activity before = read_activity(cpus, spawner_.parents());
    Activity after;
    int failures = 0;
    try {
      failures = sweep(jobs, rule, setup, store, executor);
      after = read_activity(cpus, spawner_.parents());
      extras.inspect(setup.inputs, executor);
      extras.time_backward(setup.inputs, {rule, platform_.budget}, executor);
    } catch (const Interrupted&) {
      watch.finish(store, run.trace);
      throw;
    }
    watch.finish(store, run.trace);

    console_.clear_status();
    if (jobs.empty() && !extras.has_worked()) {
      store.save_description();
      if (command_.timeline) console_.warning("nothing ran, so no timeline was taken; add --force");
      console_.note(fmt::format("{} is already complete for {}; --force measures again",
                                store.name(), to_string(setup.layers)));
    }
    print_result((std::exchange(has_printed_, true) ? "\n" : "") +
                 results_table(*store.saved(), Style::of(STDOUT_FILENO),
                               {.memory = command_.extras.tensors}));
    if (jobs.empty()) return extras.failures() == 0;
    for (const std::string& warning :
         disturbances(before, after, static_cast<int>(cpus.size()), platform_.runtime.threads)) {
      console_.warning(warning);
    }
    remark_on_jobs(jobs, *store.saved(), console_);
    return failures + extras.failures() == 0;
  }

 private:
  /// Returns the number of failures.
  int sweep(std::vector<Job>& jobs, const StoppingRule& rule, const ProfileSetup& setup,
            ResultsStore& store, ProcessExecutor& executor) {
    Progress progress(jobs, rule, console_);
    Recorder recorder(
        store,
        [&](const Job& job) {
          return row_of(job, setup.model, setup.description.batch_size, rule,
                        platform_.idle_worker_bytes);
        },
        progress, console_);
    recorder_ = &recorder;
    try {
      run_sweep(jobs, setup.inputs, {rule, platform_.budget}, executor, recorder);
    } catch (...) {
      recorder_ = nullptr;
      recorder.save();
      throw;
    }
    recorder_ = nullptr;
    recorder.save();
    return recorder.failures();
  }

  const ProfileCommand& command_;
  Console& console_;
  Recorder* recorder_ = nullptr;
  Spawner spawner_;
  Platform platform_;
  bool has_printed_ = false;
};

int profile(const ProfileCommand& command, std::list<Run>& runs, Console& console) {
  if (command.cpus) pin_to(*command.cpus);
  // All files are opened first, so that a bad one is found before anything is measured.
  std::vector<std::optional<int>> sizes(command.batch_sizes.begin(), command.batch_sizes.end());
  if (sizes.empty()) sizes.emplace_back();
  for (const auto& size : sizes) {
    Run& run = runs.emplace_back(size, ResultsStore(path_for(command.results, command, size)));
    if (command.extras.traced) run.trace.emplace(path_for(command.trace, command, size));
  }

  Profiler profiler(command, console);
  if (runs.size() == 1) return profiler.measure(runs.front()) ? 0 : 1;
  bool all_done = true;
  for (Run& run : runs) {
    console.note(fmt::format("batch size {}, into {}", *run.batch_size, run.store.name()));
    try {
      all_done = profiler.measure(run) && all_done;
    } catch (const UsageError&) {
      throw;
    } catch (const Error& error) {
      console.error(error.what());  // another size may still work
      all_done = false;
    }
  }
  return all_done ? 0 : 1;
}

std::string how_to_resume(const std::list<Run>& runs) {
  std::vector<std::string> files;
  std::vector<std::string> not_begun;
  for (const Run& run : runs) {
    if (run.store.saved() != nullptr) files.push_back(run.store.name());
    if (!run.outdated && run.batch_size) {
      not_begun.push_back(fmt::format("-b {} -o {}", *run.batch_size, run.store.name()));
    }
  }
  const bool forced = std::ranges::any_of(runs, &Run::outdated);
  return fmt::format(
      "interrupted; {}. Run the same command again{} to resume{}",
      files.empty() ? "nothing was measured yet"
                    : "all that was measured is in " + join(files, ", "),
      forced ? " without --force" : "",
      forced && !not_begun.empty() ? ", and with it for " + join(not_begun, " and for ") : "");
}

}  // namespace

int run(const ProfileCommand& command, Console& console) {
  catch_signals();
  std::list<Run> runs;
  try {
    return profile(command, runs, console);
  } catch (const Interrupted&) {
    throw Interrupted(how_to_resume(runs));
  }
}

}  // namespace shardprof

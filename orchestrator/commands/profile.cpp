#include <fmt/format.h>

#include <list>

#include "common/text.hpp"
#include "orchestrator/commands/profile_checks.hpp"
#include "orchestrator/commands/profile_host.hpp"
#include "orchestrator/commands/profile_remarks.hpp"
#include "orchestrator/commands/profile_watch.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/report/results_view.hpp"

namespace shardprof {
namespace {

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

/// False if a layer failed.
bool measure(const ProfileCommand& command, Run& run, ProfileHost& host, bool& has_printed,
             Console& console) {
  ResultsStore& store = run.store;
  const ProfileSetup setup = set_up_profile(command, run.batch_size, host.describe(), store.saved(),
                                            host.spawner(), console);
  store.begin(setup.description);
  std::vector<Job> jobs =
      plan_jobs(command.modes, setup.layers, command.force ? nullptr : store.saved());
  const StoppingRule rule = rule_within_limits(jobs, command, setup.description, store);
  if (!jobs.empty()) warn_of_machine(setup.description, console);
  check_jobs(jobs, command, setup.description, store.saved(), console);
  if (command.force) outdate_rows_of(jobs, store);
  run.outdated = command.force;

  Watch watch(command, host.platform(), console);
  ProcessExecutor executor = host.executor_for(setup.model, watch.log());
  RowExtras extras(command.extras, plan_jobs(command.modes, setup.layers, nullptr), store, console);
  const auto save = [&](News news) {
    store.put(std::move(news));
    store.save();
  };
  ProfileHost::Outcome outcome;
  try {
    outcome = host.sweep(jobs, rule, setup, executor, {.save = save}, Progress::Lines::per_row);
    extras.inspect(setup.inputs, executor);
    extras.time_backward(setup.inputs, {rule, host.platform().budget}, executor);
  } catch (const Interrupted&) {
    watch.finish(store, run.trace);
    throw;
  }
  watch.finish(store, run.trace);

  console.clear_status();
  if (jobs.empty() && !extras.has_worked()) {
    store.save_description();
    if (command.timeline) console.warning("nothing ran, so no timeline was taken; add --force");
    console.note(fmt::format("{} is already complete for {}; --force measures again", store.name(),
                             to_string(setup.layers)));
  }
  print_result(
      (std::exchange(has_printed, true) ? "\n" : "") +
      results_table(*store.saved(), Style::of(STDOUT_FILENO), {.memory = command.extras.tensors}));
  if (jobs.empty()) return extras.failures() == 0;
  for (const std::string& warning : outcome.disturbances) console.warning(warning);
  remark_on_jobs(jobs, *store.saved(), console);
  report_blocked(jobs, console);
  return outcome.failures + extras.failures() == 0;
}

int profile(const ProfileCommand& command, std::list<Run>& runs, Console& console) {
  if (command.cpus) pin_to(*command.cpus);
  // All files are opened first, so that a bad one is found before anything is measured.
  std::vector<std::optional<int>> sizes(command.batch_sizes.begin(), command.batch_sizes.end());
  if (sizes.empty()) sizes.emplace_back();
  for (const auto& size : sizes) {
    Run& run = runs.emplace_back(size, ResultsStore(path_for(command.results, command, size)));
    if (command.extras.traced) run.trace.emplace(path_for(command.trace, command, size));
  }

  ProfileHost host(command, console);
  bool has_printed = false;
  if (runs.size() == 1) return measure(command, runs.front(), host, has_printed, console) ? 0 : 1;
  bool all_done = true;
  for (Run& run : runs) {
    console.note(fmt::format("batch size {}, into {}", *run.batch_size, run.store.name()));
    try {
      all_done = measure(command, run, host, has_printed, console) && all_done;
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

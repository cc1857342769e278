#include "orchestrator/profile/profile.hpp"

#include <fmt/format.h>
#include <list>

#include "common/text.hpp"
#include "orchestrator/base/signals.hpp"
#include "orchestrator/profile/checks.hpp"
#include "orchestrator/profile/distinct.hpp"
#include "orchestrator/profile/shares.hpp"
#include "orchestrator/profile/timeline.hpp"
#include "orchestrator/profile/trial.hpp"

namespace shardprof {
namespace {

using ShowResults = std::function<void(const Results&)>;

/// This bounds the disk and the memory that a brief profile takes, unless its blocks are larger.
constexpr std::uint64_t brief_part_bytes = 2'000'000'000;

/// With several batch sizes, results.yml becomes results-b4.yml.
fs::path path_for(fs::path path, const ProfileRequest& request, std::optional<int> batch_size) {
  if (request.batch_sizes.size() < 2 || !path.has_filename()) return path;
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

bool wants_trial(const ProfileRequest& request, const ProfileSetup& setup) {
  constexpr int least_careful = 5;
  const bool is_quick = request.rule.iterations.value_or(least_careful) < least_careful ||
                        request.rule.warmup_passes == 0;
  return request.trial.value_or(!is_quick) && request.modes.individual &&
         setup.layers.size() == setup.model.size() && !setup.model.manifest.gguf;
}

/// Such a range is measured anew as the user's own, which is never dropped.
bool asks_for_refined_range(const Modes& modes, const ProfileSetup& setup, const Results& saved) {
  const auto is_refined = [&](const Job& job) {
    const auto row = saved.range_rows.find(job.range);
    return job.as_range && row != saved.range_rows.end() && row->second.refined;
  };
  return std::ranges::any_of(
      plan_jobs(modes, setup.layers, {setup.description.workload()}, nullptr), is_refined);
}

/// Drops the jobs of layers that others stand for, and returns those layers.
std::set<int> keep_distinct(std::vector<Job>& jobs, const LayerClasses& classes, bool is_brief,
                            const ProfileSetup& setup, const Results* earlier,
                            SweepSettings& settings) {
  const bool is_accelerated = setup.description.is_accelerated();
  std::optional<std::uint64_t> enough_bytes;
  if (is_brief && setup.model.manifest.gguf) {
    enough_bytes = bytes_beyond_caches(is_accelerated);
    settings.part_bytes = std::max(brief_part_bytes, 2 * *enough_bytes);
  }
  std::set<int> skipped = thin_out(jobs, classes, setup.model, earlier, enough_bytes);
  settings.stand_ins = find_stand_ins(classes, layers_of(jobs));
  settings.evict_bytes = bytes_to_evict(setup.model, jobs, is_accelerated, settings.budget);
  return skipped;
}

/// Where the caches are cleared anyway, more layers in a group would only take memory.
void keep_groups_small(SweepSettings& settings, const std::vector<Job>& jobs,
                       const LayerFolder& model) {
  // In training a layer takes several times its weights, and could exceed such a budget by itself.
  const bool trains = !jobs.empty() && jobs.front().workload.trains();
  if (settings.evict_bytes == 0 || model.manifest.gguf || trains) return;
  std::uint64_t enough_bytes = 4'000'000'000;
  for (const Job& job : jobs)
    enough_bytes = std::max(enough_bytes, 2 * model.weights_bytes(job.range));
  std::uint64_t& allowed = settings.budget.memory.host_bytes;
  allowed = std::min(allowed, enough_bytes + settings.evict_bytes);
}

void note_trial(const ProfileRequest& request, ProfileSetup& setup, Console& console) {
  if (wants_trial(request, setup)) {
    setup.description.settings.trial.set(true);
  } else if (request.trial.value_or(false) && !setup.model.manifest.gguf) {
    console.warning("--trial needs all the single layers of a PyTorch model, so it is left out");
  }
}

Brief brief_of(const ProfileRequest& request) {
  return request.brief.value_or(
      Brief{.compared = request.trial.value_or(true) ? Compared::all : Compared::nothing});
}

/// The warnings so far are also saved with the rows.
void remark_on_sweep(const ProfileRequest& request, const std::vector<Job>& jobs,
                     const ProfileHost::Outcome& outcome, const ProfileSetup& setup,
                     const SweepSettings& settings, ResultsStore& store, Console& console) {
  for (const std::string& warning : outcome.disturbances) console.warning(warning);
  remark_on_jobs(jobs, setup.description.layers, console);
  if (std::vector<std::string> given = console.take_warnings(); !given.empty()) {
    store.save({.warnings = std::move(given)});
  }
  if (!request.brief) remark_on_rows(jobs, *store.saved(), settings.rule, console);
  report_blocked(jobs, console);
}

void add_collectives(const ProfileRequest& request, const ProfileSetup& setup,
                     const ProfileHost& host, ResultsStore& store, Console& console) {
  const Results* saved = store.saved();
  if (saved == nullptr || saved->degree() == 1) return;
  if (!request.force && !saved->runtime.collectives.empty()) return;
  store.put_collectives(
      time_collectives(host, saved->degree(), largest_collective_bytes(setup), console));
  store.save();
}

/// A file that was complete without a trial gets one only on request.
bool is_trial_due(const ProfileRequest& request, const ProfileSetup& setup, const Results* saved) {
  return wants_trial(request, setup) && saved != nullptr &&
         (request.trial || saved->settings.trial) && lacks_trial(*saved);
}

/// Has the sweep run the trial on its own workers, whose luck with memory the rows share. `trial`
/// then returns those samples. Outside generation a layer may well leak, which only its release
/// shows, so the trial waits for that.
void try_before_release(Recorder::Hooks& hooks, TakeTrial& trial, const ProfileSetup& setup,
                        ProfileHost& host, Console& console) {
  if (!setup.description.generation) return;
  hooks.before_release = [&](Rows rows, const std::vector<RangeWorker*>& workers) {
    if (std::ssize(rows) < setup.model.size()) return;
    Results results = setup.description;
    results.layer_rows = std::move(rows);
    if (!has_room_beside_sweep(results, host.platform().budget)) return;
    trial = [taken = sample_trial(setup, results, workers, host, console)] { return taken; };
  };
}

/// False if a layer failed.
bool measure(const ProfileRequest& request, Run& run, ProfileHost& host, const ShowResults& show,
             Console& console) {
  ResultsStore& store = run.store;
  if (store.saved() != nullptr)
    std::ranges::for_each(store.saved()->unused_keys, warnings_to(console));
  console.take_warnings();
  const ModelRequest model =
      store.whole() != nullptr ? in_type_of(*store.whole(), request.model) : request.model;
  ProfileSetup setup =
      set_up_profile(model, run.batch_size, host.describe(request.rule, request.labels),
                     store.saved(), host.spawner(), console);
  check_ranges(request.modes, setup.layers);
  check_degrees(setup, model, request.degrees, run.batch_size, host.spawner(), console);
  say_why_eager(setup.model, console);
  host.take_on(setup.model);
  setup.description.runtime = host.describe(request.rule, {}).runtime;
  note_trial(request, setup, console);
  store.begin(setup.description);
  const Brief brief = brief_of(request);
  for (const fs::path& relative : brief.relatives)
    borrow_from_relative(relative, setup, host.spawner(), store);
  const std::vector<Workload> workloads = setup.description.measured_workloads();
  if (store.saved() != nullptr && asks_for_refined_range(request.modes, setup, *store.saved()))
    store.drop_refined_ranges();
  const Results* earlier = request.force ? nullptr : store.saved();
  const bool is_fresh = earlier == nullptr || earlier->layer_rows.empty();
  const Budget& budget = host.platform().budget;
  std::vector<Job> jobs = plan_jobs(request.modes, setup.layers, workloads, earlier);
  check_room_for_cache(jobs, setup.model, budget);
  SweepSettings settings{
      rule_within_limits(jobs, request.rule, request.force, setup.description, store), budget};
  const std::vector<Job> replaced = request.force ? jobs : std::vector<Job>();

  LayerClasses classes;
  std::set<int> skipped;
  if (request.modes.individual &&
      wants_distinct(request.distinct, setup, budget.capacity, earlier, console)) {
    classes = host.find_classes(setup);
    skipped = keep_distinct(jobs, classes, request.brief.has_value(), setup, earlier, settings);
    if (!request.host.memory_budget_bytes) keep_groups_small(settings, jobs, setup.model);
  }
  if (!jobs.empty()) warn_of_machine(setup.description, console);
  check_jobs(request.force ? replaced : jobs, request.force, setup.description, store.saved(),
             console);
  fetch_weights_for(jobs, setup, settings, console);
  if (request.force) outdate_rows_of(replaced, store);
  run.outdated = request.force;

  std::function<GpuMonitor()> gpu;
  if (host.platform().runtime.accelerator) gpu = [&] { return host.platform().gpu_monitor(); };
  Watch watch(request.timeline, request.extras.traced, gpu, console);
  const auto save = [&](RowUpdates updates) { store.save(std::move(updates)); };
  ExtrasOutcome extras;
  TakeTrial trial = [&] { return sample_trial(setup, *store.saved(), {}, host, console); };
  ProfileHost::Outcome outcome;
  try {
    ReferenceTimer reference(host.spawner());
    Recorder::Hooks hooks{.save = save};
    // Neither would say anything of rows that an earlier run has measured.
    if (wants_trial(request, setup) && is_fresh && !setup.description.is_accelerated()) {
      hooks.between_steps = [&] { reference.time_if_due(); };
      try_before_release(hooks, trial, setup, host, console);
    }
    const RowUpdates tried = brief.trial ? RowUpdates{.llama_trial = brief.trial}
                                         : try_llama_cpp(jobs, setup, host, brief.compared);
    store.put(tried);
    outcome = host.sweep(jobs, settings, setup, watch.log(), hooks,
                         request.brief ? Progress::Lines::few : Progress::Lines::per_row);
    std::ranges::for_each(tried.warnings, warnings_to(console));
    if (const std::optional<double> seconds = reference.finish()) store.put_reference(*seconds);
    ProcessExecutor executor = host.executor_for(setup.model, watch.log());
    extras = add_extras(request.extras, plan_jobs(request.modes, setup.layers, workloads, nullptr),
                        setup, settings, executor, store, console);
    copy_rows(skipped, classes, setup.model, store);
  } catch (const Interrupted&) {
    watch.finish(store, run.trace);
    throw;
  }
  watch.finish(store, run.trace);

  const bool has_trial = is_trial_due(request, setup, store.saved());
  if (has_trial) add_trial(trial, host, store, console);
  add_collectives(request, setup, host, store, console);

  console.clear_status();
  if (jobs.empty() && extras.jobs == 0 && !has_trial) {
    store.save_description();
    if (request.timeline) console.warning("nothing ran, so no timeline was taken; add --force");
    console.note(fmt::format("{} is already complete for {}; --force measures again", store.name(),
                             to_string(setup.layers)));
  }
  show(*store.saved());
  if (jobs.empty()) return extras.failures == 0;
  remark_on_sweep(request, jobs, outcome, setup, settings, store, console);
  return outcome.failures + extras.failures == 0;
}

/// On a CPU the ranks divide the cores among them, unless the threads are given.
bool measure_share(ProfileRequest request, int degree, const Run& whole, const ShowResults& show,
                   Console& console) {
  request.model = share_of(request.model, degree);
  request.degrees.clear();
  request.extras.traced = false;
  // That a share fits in memory is no reason to measure more of it than of the whole.
  if (!request.distinct && repeats_rows(whole.store.saved())) request.distinct = true;
  if (request.host.setup.threads == 0 && device_kind(request.host.device) == "cpu")
    request.host.setup.threads = std::max(default_threads(allowed_cpus()) / degree, 1);
  console.note(fmt::format("the share of one of {} ranks", degree));
  ResultsStore store(whole.store.name(), degree);
  Run run{whole.batch_size, std::move(store)};
  ProfileHost host(request.host, console);
  return measure(request, run, host, show, console);
}

bool measure_degrees(const ProfileRequest& request, Run& run, ProfileHost& host,
                     const ShowResults& show, Console& console) {
  bool all_done = measure(request, run, host, show, console);
  for (const int degree : request.degrees)
    all_done = measure_share(request, degree, run, show, console) && all_done;
  return all_done;
}

void refuse_to_join_model(const std::string& flag, const fs::path& output,
                          const ModelSource& source) {
  std::error_code absent;
  if (source.file && is_model_file_name(output.filename()) &&
      fs::equivalent(fs::absolute(output).parent_path(), *source.file, absent)) {
    throw UsageError(
        fmt::format("{} names a file that is or would be part of the model in {}; name another",
                    flag, source.file->string()));
  }
}

void check_outputs(const ProfileRequest& request, const std::vector<std::optional<int>>& sizes) {
  std::vector<fs::path> inputs = request.input_files();
  const auto check = [&](const char* flag, const std::string& path) {
    for (const auto& size : sizes) {
      refuse_to_overwrite(flag, path_for(path, request, size), inputs);
      refuse_to_join_model(flag, path_for(path, request, size), request.model.source);
    }
  };
  check("-o", request.results);
  for (const auto& size : sizes) inputs.push_back(path_for(request.results, request, size));
  if (request.extras.traced) check("--trace", request.trace);
}

/// A folder shows without any worker whether the run would be past a limit.
void check_limits(const ProfileRequest& request, const Run& run) {
  const ModelRequest& model = request.model;
  if (!model.source.file || !fs::is_directory(*model.source.file)) return;
  const LayerFolder folder = open_layer_folder(*model.source.file);
  const std::int64_t fixed = folder.manifest.fixed_batch_size;
  const Workload workload{.batch = run.batch_size.value_or(fixed > 0 ? fixed : default_batch_size)};
  for (const TensorSpec& spec : model.inputs.shapes) check_tensor_size(spec, workload);
  const LayerRange layers{model.layer_start,
                          std::min(model.layer_end.value_or(folder.size()), folder.size())};
  rule_within_limits(
      plan_jobs(request.modes, layers, {workload}, request.force ? nullptr : run.store.saved()),
      request.rule, request.force, {}, run.store);
}

bool measure_all(const ProfileRequest& request, std::list<Run>& runs, const ShowResults& show,
                 Console& console) {
  if (request.host.cpus) pin_to(*request.host.cpus);
  // All files are opened first, so that a bad one is found before anything is measured.
  std::vector<std::optional<int>> sizes(request.batch_sizes.begin(), request.batch_sizes.end());
  if (sizes.empty()) sizes.emplace_back();
  check_outputs(request, sizes);
  for (const auto& size : sizes) {
    Run& run = runs.emplace_back(size, ResultsStore(path_for(request.results, request, size)));
    if (request.extras.traced)
      run.trace.emplace(path_for(request.trace, request, size), trace_kind);
  }
  check_limits(request, *std::ranges::min_element(runs, {}, &Run::batch_size));

  ProfileHost host(request.host, console);
  if (runs.size() == 1) return measure_degrees(request, runs.front(), host, show, console);
  bool all_done = true;
  for (Run& run : runs) {
    console.note(fmt::format("batch size {}, into {}", *run.batch_size, run.store.name()));
    try {
      all_done = measure_degrees(request, run, host, show, console) && all_done;
    } catch (const UsageError&) {
      throw;
    } catch (const Error& error) {
      console.error(error.what());  // another size may still work
      all_done = false;
    }
  }
  return all_done;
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

std::vector<fs::path> ProfileRequest::input_files() const {
  std::vector<fs::path> files{config, model.inputs.file,
                              model.source.file.value_or(model.source.exported.source)};
  files.insert(files.end(), host.setup.libraries.begin(), host.setup.libraries.end());
  return files;
}

bool run_profile(const ProfileRequest& request, const ShowResults& show, Console& console) {
  catch_signals();
  std::list<Run> runs;
  try {
    return measure_all(request, runs, show, console);
  } catch (const Interrupted&) {
    throw Interrupted(how_to_resume(runs));
  }
}

}  // namespace shardprof

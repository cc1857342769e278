#include "orchestrator/profile/checks.hpp"

#include <algorithm>
#include <fmt/format.h>

#include "common/limits.hpp"
#include "common/text.hpp"
#include "orchestrator/base/disturbances.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/model/checkpoint.hpp"
#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/results_file.hpp"
#include "orchestrator/results/row_warnings.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

/// The SHA-256 of the file that the layer's input comes from; empty for generated inputs.
std::string source_of_input(int layer, const Results& results) {
  const auto after = results.inputs.upper_bound(layer);
  return after == results.inputs.begin() ? "" : std::prev(after)->second.sha256;
}

void check_top_ups(const std::vector<Job>& jobs, const Results& now, const Results& earlier) {
  for (const Job& job : jobs) {
    const int layer = job.range.first;
    if (job.samples.total_s.empty() ||
        source_of_input(layer, now) == source_of_input(layer, earlier)) {
      continue;
    }
    throw Error(
        fmt::format("the samples of {} so far were taken on other inputs; leave out -s and "
                    "--inputs to top them up, or add --force",
                    to_string(job.range)));
  }
}

/// Whether any of the file's rows will stand beside the new ones.
bool keeps_rows(const std::vector<Job>& jobs, const Results& earlier, bool force) {
  if (!force) return true;
  std::size_t replaced = 0;
  for (const Job& job : jobs) {
    replaced += job.as_layer ? earlier.layer_rows.count(job.range) : 0;
    replaced += job.as_range ? earlier.range_rows.count(job.range) : 0;
  }
  return replaced < earlier.layer_rows.size() + earlier.range_rows.size();
}

void warn_of_cold_starts(const std::vector<Job>& jobs, Console& console) {
  constexpr double cold_start_s = 0.0001;
  double total_s = 0;
  int cold = 0;
  for (const Job& job : jobs) {
    if (!job.as_layer || job.state != Job::State::done) continue;
    total_s += summarise(job.samples.in_stage_s()).p50;
    cold += job.led_in ? 0 : 1;
  }
  if (cold < 2 || cold * cold_start_s <= worrying_share * total_s) return;
  console.warning(
      "layers this short each include up to 0.1 ms for starting cold, as they have side effects "
      "or too little warm-up, so their sum overstates a range; raise -b, or use --mode range");
}

void warn_of_cuts_on_host(const std::vector<Job>& jobs, int layers, Console& console) {
  const auto found = std::ranges::find_if(
      jobs, [&](const Job& job) { return job.range.last < layers && job.memory.leaves_on_host; });
  if (found == jobs.end()) return;
  console.warning(fmt::format(
      "layer {} leaves a tensor on the CPU, but each layer is measured with its inputs on the "
      "device, so sums across that cut are wrong; cut elsewhere with --at",
      found->range.last));
}

}  // namespace

void check_ranges(const Modes& modes, const LayerRange& layers) {
  for (const LayerRange& range : modes.more_ranges) {
    if (range.first >= layers.first && range.last <= layers.last) continue;
    throw UsageError(fmt::format("--ranges names {}, but the sweep covers {}", to_string(range),
                                 to_string(layers)));
  }
}

void check_room_for_cache(const std::vector<Job>& jobs, const LayerFolder& model,
                          const Budget& budget) {
  const std::uint64_t host = budget.largest_range.host_bytes;
  const std::uint64_t device = budget.largest_range.device_bytes;
  for (const Job& job : jobs) {
    if (!job.workload.generates() || job.range.size() > 1) continue;
    const LayerInfo& layer = model.layer(job.range.first);
    for (const Workload& workload : job.workloads()) {
      const std::uint64_t bytes = layer.cache.value().bytes(workload);
      const std::uint64_t room = device == no_limit ? host : device;
      if (bytes <= room) continue;
      throw Error(fmt::format(
          "the cache of {} for {} at a context of {} takes {}, but {} is all that is allowed here; "
          "lower -c or --users, or raise {}",
          to_string(job.range), counted(workload.batch, "user"), workload.context,
          format_bytes(static_cast<double>(bytes)), format_bytes(static_cast<double>(room)),
          device == no_limit ? "--memory-budget" : "--device-memory-budget"));
    }
  }
}

void fetch_weights_for(const std::vector<Job>& jobs, const ProfileSetup& setup,
                       const SweepSettings& settings, Console& console) {
  std::set<int> layers;
  InputChain chain(setup.inputs, settings.stand_ins);
  for (const Job& job : jobs) {
    if (!settings.budget.holds(setup.model.weights_bytes(job.range))) continue;
    for (const int feeder : chain.feeders(job.range.first)) {
      layers.insert(feeder);
      chain.put(feeder + 1, nullptr);
    }
    layers.merge(layers_of({job}));
  }
  std::erase_if(layers, [&](int layer) {
    return !settings.budget.holds(setup.model.layer(layer).weights_bytes);
  });
  fetch_weights(setup.model, layers, console);
}

StoppingRule rule_within_limits(const std::vector<Job>& jobs, StoppingRule rule, bool force,
                                const Results& now, const ResultsStore& store) {
  constexpr std::size_t of_training = 2;
  const std::size_t lists_per_workload =
      (now.is_accelerated() ? keys_of<Samples>().size() - of_training : 1) +
      (now.training ? of_training : 0);
  const std::uint64_t lists_per_row = now.measured_workloads().size() * lists_per_workload;
  std::uint64_t lists = 0;
  for (const Job& job : jobs) lists += lists_per_row * (job.as_layer && job.as_range ? 2 : 1);
  std::uint64_t kept = 0;
  if (store.saved() != nullptr && !force) {
    for (const Rows* rows : {&store.saved()->layer_rows, &store.saved()->range_rows}) {
      for (const auto& [range, row] : *rows) {
        kept += row.complete ? lists_per_row * row.samples.total_s.size() : 0;
      }
    }
  }

  const std::uint64_t room = limits::samples - std::min(kept, limits::samples);
  if (rule.iterations && lists * *rule.iterations > room) {
    throw UsageError(fmt::format("{} would hold {} samples, more than the limit of {}; lower -i",
                                 store.name(), kept + lists * *rule.iterations, limits::samples));
  }
  if (lists > 0) {
    rule.sample_cap = static_cast<int>(std::min<std::uint64_t>(rule.sample_cap, room / lists));
  }
  return rule;
}

void warn_of_machine(const Results& now, Console& console) {
  const Cpus cpus = allowed_cpus();
  if (const auto warning = scaling_warning(cpus)) console.warning(*warning);
  const auto count = static_cast<double>(cpus.size());
  const double usable = std::min(count, cpu_quota().value_or(count));
  const std::int64_t threads = now.settings.threads.value_or(1);
  if (static_cast<double>(threads) > std::max(usable, 1.0)) {
    console.warning(fmt::format(
        "{} threads will wait for each other on {:g} CPUs, which slows passes; lower --threads",
        threads, usable));
  }
}

void check_jobs(const std::vector<Job>& jobs, bool force, const Results& now,
                const Results* earlier, Console& console) {
  if (jobs.empty() || earlier == nullptr || !keeps_rows(jobs, *earlier, force)) return;
  check_top_ups(jobs, now, *earlier);
  const std::vector<Conflict> differences = find_differences(*earlier, now);
  if (differences.empty()) return;
  console.warning(fmt::format(
      "the file's other rows were measured differently ({}); for times that compare, name another "
      "file with -o",
      describe_conflicts(differences, "the file", "this run")));
}

void outdate_rows_of(const std::vector<Job>& jobs, ResultsStore& store) {
  std::set<LayerRange> layers;
  std::set<LayerRange> ranges;
  for (const Job& job : jobs) {
    if (job.as_layer) layers.insert(job.range);
    if (job.as_range) ranges.insert(job.range);
  }
  store.outdate(layers, ranges);
}

void remark_on_jobs(const std::vector<Job>& jobs, int layers, Console& console) {
  warn_of_cold_starts(jobs, console);
  warn_of_cuts_on_host(jobs, layers, console);
}

void remark_on_rows(const std::vector<Job>& jobs, const Results& results, const StoppingRule& rule,
                    Console& console) {
  std::set<LayerRange> ranges;
  for (const Job& job : jobs) ranges.insert(job.range);
  for (const std::string& warning :
       find_row_warnings(results, ranges, rule.iterations.has_value())) {
    console.warning(warning);
  }
}

void report_blocked(const std::vector<Job>& jobs, Console& console) {
  const auto first = std::ranges::find(jobs, Job::State::blocked, &Job::state);
  if (first == jobs.end()) return;
  if (first->workload.generates()) {
    console.note(fmt::format("from layer {} on nothing was measured, for lack of an input",
                             first->range.first));
    return;
  }
  console.note(
      fmt::format("from layer {0} on nothing was measured, for lack of an input. Fix the "
                  "failure, or to go on past it add -l {0} and that layer's shapes with -s",
                  first->range.first));
}

}  // namespace shardprof

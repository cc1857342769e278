#include "orchestrator/commands/profile_checks.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/limits.hpp"
#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/row_keys.hpp"
#include "orchestrator/system/disturbances.hpp"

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

}  // namespace

StoppingRule rule_within_limits(const std::vector<Job>& jobs, const ProfileCommand& command,
                                const Results& now, const ResultsStore& store) {
  const std::uint64_t lists_per_row = now.is_accelerated() ? row_keys::samples.size() : 1;
  std::uint64_t lists = 0;
  for (const Job& job : jobs) lists += lists_per_row * (job.as_layer && job.as_range ? 2 : 1);
  std::uint64_t kept = 0;
  if (store.saved() != nullptr && !command.force) {
    for (const Rows* rows : {&store.saved()->layer_rows, &store.saved()->range_rows}) {
      for (const auto& [range, row] : *rows) {
        kept += row.complete ? lists_per_row * row.samples.total_s.size() : 0;
      }
    }
  }
  StoppingRule rule = command.rule;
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
  const std::int64_t threads = now.settings.at("threads").as_int(1);
  if (static_cast<double>(threads) > std::max(usable, 1.0)) {
    console.warning(fmt::format(
        "{} threads will wait for each other on {:g} CPUs, which slows passes; lower --threads",
        threads, usable));
  }
}

void check_jobs(const std::vector<Job>& jobs, const ProfileCommand& command, const Results& now,
                const Results* earlier, Console& console) {
  if (jobs.empty() || earlier == nullptr || !keeps_rows(jobs, *earlier, command.force)) return;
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

}  // namespace shardprof

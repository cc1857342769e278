#include "orchestrator/commands/profile_checks.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/limits.hpp"
#include "orchestrator/results/statistics.hpp"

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

/// The SHA-256 of the file that the layer's input comes from; empty for generated inputs.
std::string source_of_input(int layer, const Results& results) {
  const auto after = results.inputs.upper_bound(layer);
  return after == results.inputs.begin() ? "" : std::prev(after)->second.sha256;
}

void check_top_ups(const std::vector<Job>& jobs, const Results& now, const Results& earlier) {
  for (const Job& job : jobs) {
    const int layer = job.range.first;
    if (job.samples_s.empty() || source_of_input(layer, now) == source_of_input(layer, earlier)) {
      continue;
    }
    throw Error(
        fmt::format("the samples of {} so far were taken on other inputs; leave out -s and "
                    "--inputs to top them up, or add --force",
                    to_string(job.range)));
  }
}

void warn_of_other_value(const char* key, const yaml::Node& now, const yaml::Node& earlier,
                         Console& console) {
  const std::string& ours = now.at(key).scalar;
  const std::string theirs = earlier.text_or(key, ours);
  if (theirs == ours) return;
  console.warning(
      fmt::format("the file's rows were measured with {} {}, and this run has {}; for "
                  "times that compare, name another file with -o",
                  key, theirs, ours));
}

}  // namespace

void check_jobs(const std::vector<Job>& jobs, const ProfileCommand& command, const Results& now,
                const Results* earlier, Console& console) {
  check_sample_count(jobs, command, earlier);
  if (earlier == nullptr || jobs.empty() || command.force) return;
  check_top_ups(jobs, now, *earlier);
  warn_of_other_value("libtorch", now.system, earlier->system, console);
  warn_of_other_value("warmup_passes", now.settings, earlier->settings, console);
}

void remark_on_jobs(const std::vector<Job>& jobs, Console& console) {
  warn_of_short_layers(jobs, console);
  report_blocked(jobs, console);
}

}  // namespace shardprof

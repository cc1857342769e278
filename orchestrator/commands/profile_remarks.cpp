#include "orchestrator/commands/profile_remarks.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/text.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

/// An error that could move a cut.
constexpr double worrying_share = 0.05;

void warn_of_noise(const std::vector<Job>& jobs, Console& console) {
  constexpr std::size_t most_named = 3;
  std::vector<std::pair<double, LayerRange>> noisy;
  for (const Job& job : jobs) {
    const double margin = summarise(job.samples.in_stage_s()).margin();
    if (job.state == Job::State::done && margin > worrying_share) {
      noisy.emplace_back(margin, job.range);
    }
  }
  if (noisy.empty()) return;
  const std::string count = counted(std::ssize(noisy), "noisy row");
  std::ranges::sort(noisy, std::greater());
  noisy.resize(std::min(noisy.size(), most_named));
  const auto named = [](const auto& row) {
    return fmt::format("{} +/-{:.0f}%", to_string(row.second), 100 * row.first);
  };
  console.warning(
      fmt::format("{}, at worst {}; on a quieter machine or with a longer --max-time, "
                  "measure again with --force",
                  count, join(noisy, ", ", named)));
}

void warn_of_drift(const Results& results, Console& console) {
  for (const Drift& drift : find_drifts(results)) {
    if (drift.share() <= worrying_share) continue;
    console.warning(fmt::format(
        "layer {}'s time drifted by {:.0f}% between groups of workers, so their rows "
        "compare less well; a larger --memory-budget or a smaller -b makes fewer groups",
        drift.reference_layer, 100 * drift.share()));
  }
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

void warn_of_leaks(const std::vector<Job>& jobs, Console& console) {
  for (const Job& job : jobs) {
    const auto growth = job.released ? find_growth(job.released->held) : std::nullopt;
    if (!growth || !growth->is_steady) continue;
    console.warning(fmt::format(
        "memory is leaking in {}: it grows by {} with every pass. --tensors lists what it keeps",
        to_string(job.range), format_bytes(growth->bytes_per_pass)));
  }
}

void warn_of_cuts_on_host(const std::vector<Job>& jobs, int layers, Console& console) {
  const auto found = std::ranges::find_if(jobs, [&](const Job& job) {
    return job.range.last < layers && job.memory.device && job.memory.device->leaves_on_host;
  });
  if (found == jobs.end()) return;
  console.warning(fmt::format(
      "layer {} leaves a tensor on the CPU, but each layer is measured with its inputs on the "
      "device, so sums across that cut are wrong; cut elsewhere with --at",
      found->range.last));
}

}  // namespace

void remark_on_jobs(const std::vector<Job>& jobs, const Results& results, Console& console) {
  warn_of_noise(jobs, console);
  warn_of_drift(results, console);
  warn_of_cold_starts(jobs, console);
  warn_of_leaks(jobs, console);
  warn_of_cuts_on_host(jobs, results.layers, console);
}

void report_blocked(const std::vector<Job>& jobs, Console& console) {
  const auto first = std::ranges::find(jobs, Job::State::blocked, &Job::state);
  if (first == jobs.end()) return;
  console.note(
      fmt::format("from layer {0} on nothing was measured, for lack of an input. Fix the "
                  "failure, or to go on past it add -l {0} and that layer's shapes with -s",
                  first->range.first));
}

}  // namespace shardprof

#include "orchestrator/doctor/noise.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>

#include "common/hasher.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/system/disturbances.hpp"

namespace shardprof {
namespace {

/// Like a layer, a pass computes on more than the nearest caches hold.
std::vector<double> time_passes() {
  using Clock = std::chrono::steady_clock;
  constexpr std::size_t least_passes = 20;
  constexpr int hashes_per_pass = 8;
  const std::string weights(16'000'000, 'w');
  std::vector<double> passes_s;
  const auto end = Clock::now() + std::chrono::seconds(1);
  while (passes_s.size() < least_passes || Clock::now() < end) {
    throw_if_interrupted();
    const auto start = Clock::now();
    for (int i = 0; i < hashes_per_pass; ++i) hash_of(weights);
    passes_s.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  return passes_s;
}

}  // namespace

Finding judge_passes(const std::vector<double>& passes_s) {
  constexpr double harmless_share = 0.1;
  const Summary summary = summarise(passes_s);
  const double share = summary.p90 / summary.min - 1;
  const std::string text = fmt::format(
      "one in ten equal passes took {:.0f}% longer than the fastest, or more", 100 * share);
  if (share <= harmless_share) return {"noise", Finding::Status::ok, text};
  return {"noise", Finding::Status::warning,
          text + "; stop other work, or give profile a longer --max-time"};
}

std::vector<Finding> check_noise() {
  const Cpus cpus = allowed_cpus();
  const Activity before = read_activity(cpus, {::getpid()});
  std::vector<Finding> findings{judge_passes(time_passes())};
  std::vector<std::string> warnings =
      disturbances(before, read_activity(cpus, {::getpid()}), static_cast<int>(cpus.size()),
                   default_threads(cpus), "check again");
  if (const auto warning = scaling_warning(cpus)) warnings.push_back(*warning);
  for (std::string& warning : warnings) {
    findings.push_back({"noise", Finding::Status::warning, std::move(warning)});
  }
  return findings;
}

}  // namespace shardprof

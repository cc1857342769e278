#include "orchestrator/sweep/reference.hpp"

#include "orchestrator/results/statistics.hpp"

namespace shardprof {

const Job* choose_reference(const std::vector<Job*>& finished) {
  std::vector<const Job*> layers;
  std::vector<double> times_s;
  for (const Job* job : finished) {
    if (job->range.size() > 1 || !job->latest_time_s()) continue;
    layers.push_back(job);
    times_s.push_back(*job->latest_time_s());
  }
  if (layers.empty()) return nullptr;
  const double usual_s = summarise(times_s).p50;
  return std::ranges::min(layers, {}, [&](const Job* job) {
    return std::pair(*job->latest_time_s() < usual_s / 2,
                     job->loaded.weights_bytes + job->memory.peak_bytes + total_bytes(job->inputs));
  });
}

}  // namespace shardprof

#include "orchestrator/sweep/job.hpp"

namespace shardprof {

std::vector<Job> plan_jobs(const Modes& modes, const LayerRange& layers, const Results* earlier) {
  std::vector<Job> jobs;
  const auto add = [&](const LayerRange& range, bool as_layer) {
    Job job{.range = range, .as_layer = as_layer, .as_range = !as_layer};
    if (earlier != nullptr) {
      const Rows& rows = as_layer ? earlier->layer_rows : earlier->range_rows;
      const auto row = rows.find(range);
      if (row != rows.end() && !row->second.outdated) {
        if (row->second.complete) return;
        job.samples_s = row->second.samples_s;
      } else if (earlier->failures.contains(range)) {
        job.samples_s = earlier->failures.at(range).samples_s;
      }
    }
    // The first cumulative range is the first layer, which need not be measured twice.
    if (!jobs.empty() && jobs[0].range == range && jobs[0].samples_s == job.samples_s) {
      jobs[0].as_range = true;
    } else {
      jobs.push_back(std::move(job));
    }
  };
  if (modes.individual) {
    for (int layer = layers.first; layer <= layers.last; ++layer) add({layer, layer}, true);
  }
  // The whole range comes next, as it is the one that the layers' sum is compared with.
  if (modes.range || modes.cumulative) add(layers, false);
  if (modes.cumulative) {
    for (int last = layers.first; last < layers.last; ++last) add({layers.first, last}, false);
  }
  return jobs;
}

}  // namespace shardprof

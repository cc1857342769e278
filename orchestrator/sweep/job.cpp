#include "orchestrator/sweep/job.hpp"

#include <set>

#include "orchestrator/results/statistics.hpp"

namespace shardprof {

void Job::start(const msg::Loaded& by_worker, std::vector<TensorInfo> given) {
  state = State::running;
  warmups_s.clear();
  older_samples = samples.total_s.size();
  first_pass_s.reset();
  loaded = by_worker;
  inputs = std::move(given);
}

void Job::add_pass(PassOutcome outcome, bool timed) {
  const PassTime& time = outcome.time;
  const bool is_first = warmups_s.empty() && samples.total_s.size() == older_samples;
  if (is_first && !outcome.disturbed) first_pass_s = time.total_s;
  if (samples.total_s.size() > older_samples) {
    outcome.memory.peak_bytes = std::max(outcome.memory.peak_bytes, memory.peak_bytes);
  }
  memory = outcome.memory;
  led_in = outcome.led_in;
  if (!outcome.backward_failure.empty()) backward_failure = std::move(outcome.backward_failure);
  outputs = std::move(outcome.outputs);
  if (!timed) warmups_s.push_back(time.total_s);
  if (outcome.disturbed) return;
  last_turn_s = outcome.turn_s;
  if (!timed) return;
  samples.total_s.push_back(time.total_s);
  if (!time.parts) return;
  samples.compute_s.push_back(time.parts->compute_s);
  samples.copy_in_s.push_back(time.parts->copy_in_s);
  samples.copy_out_s.push_back(time.parts->copy_out_s);
  if (!time.parts->queued) return;
  samples.launch_s.push_back(time.parts->queued->launch_s);
  samples.device_s.push_back(time.parts->queued->device_s);
}

std::optional<double> Job::latest_time_s() const {
  const auto count = static_cast<std::ptrdiff_t>(samples.total_s.size() - older_samples);
  if (count == 0) return std::nullopt;
  return summarise({samples.in_stage_s().end() - count, samples.in_stage_s().end()}).p50;
}

std::vector<Job> plan_jobs(const Modes& modes, const LayerRange& layers, const Results* earlier) {
  std::vector<Job> jobs;
  std::set<LayerRange> ranges;
  const auto add = [&](const LayerRange& range, bool as_layer) {
    if (!as_layer && !ranges.insert(range).second) return;
    Job job{.range = range, .as_layer = as_layer, .as_range = !as_layer};
    if (earlier != nullptr) {
      const Rows& rows = as_layer ? earlier->layer_rows : earlier->range_rows;
      const auto row = rows.find(range);
      if (row != rows.end() && !row->second.outdated) {
        if (row->second.complete) return;
        job.samples = row->second.samples;
      } else if (earlier->failures.contains(range)) {
        job.samples = earlier->failures.at(range).samples;
      }
    }
    // The first cumulative range is the first layer, which need not be measured twice.
    if (!jobs.empty() && jobs[0].range == range && jobs[0].samples == job.samples) {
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
  for (const LayerRange& range : modes.more_ranges) add(range, false);
  if (modes.cumulative) {
    for (int last = layers.first; last < layers.last; ++last) add({layers.first, last}, false);
  }
  return jobs;
}

}  // namespace shardprof

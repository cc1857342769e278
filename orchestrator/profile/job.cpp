#include "orchestrator/profile/job.hpp"

#include "orchestrator/results/statistics.hpp"

namespace shardprof {

void add_sample(Samples& samples, const PassTime& time) {
  samples.total_s.push_back(time.total_s);
  if (time.experts_s) samples.experts_s.push_back(*time.experts_s);
  if (time.training) {
    samples.forward_s.push_back(time.training->forward_s);
    samples.optimizer_s.push_back(time.training->optimizer_s);
  }
  if (!time.parts) return;
  samples.compute_s.push_back(time.parts->compute_s);
  samples.copy_in_s.push_back(time.parts->copy_in_s);
  samples.copy_out_s.push_back(time.parts->copy_out_s);
  if (!time.parts->queued) return;
  samples.launch_s.push_back(time.parts->queued->launch_s);
  samples.device_s.push_back(time.parts->queued->device_s);
}

void Job::start(const msg::Loaded& by_worker, std::vector<TensorInfo> given) {
  state = State::running;
  warmups_s.clear();
  older_samples = samples.total_s.size();
  first_pass_s.reset();
  lone_rss_bytes.reset();
  loaded = by_worker;
  inputs = std::move(given);
}

void Job::add_pass(PassOutcome outcome, bool timed) {
  const PassTime& time = outcome.time;
  const bool is_first = warmups_s.empty() && samples.total_s.size() == older_samples;
  if (is_first && !outcome.disturbed) first_pass_s = time.total_s;
  if (samples.total_s.size() > older_samples) {
    auto& peak = outcome.memory.figures.peak_bytes;
    peak = std::max(peak, memory.figures.peak_bytes);
  }
  memory = outcome.memory;
  led_in = outcome.led_in;
  if (outcome.first_prompt) first_prompt = outcome.first_prompt;
  if (!outcome.backward_failure.empty()) backward_failure = std::move(outcome.backward_failure);
  if (!outcome.inputs.empty()) inputs = std::move(outcome.inputs);
  outputs = std::move(outcome.outputs);
  if (!timed) warmups_s.push_back(time.total_s);
  if (outcome.disturbed) return;
  if (timed && time.entry_s > 0) entries_s.push_back(time.entry_s);
  last_turn_s = outcome.turn_s;
  if (timed) add_sample(samples, time);
}

void Job::add_pass(Series& series, const PassOutcome& outcome, bool timed) {
  if (series.workload.batch > 1 && !lone_rss_bytes) lone_rss_bytes = memory.figures.peak_rss_bytes;
  series.peak_bytes =
      std::max(timed ? series.peak_bytes : 0, outcome.memory.figures.peak_bytes.value_or(0));
  // These are of the process, whichever pass has raised them.
  memory.footprint = outcome.memory.footprint;
  memory.figures.peak_rss_bytes = outcome.memory.figures.peak_rss_bytes;
  series.warm = true;
  if (outcome.disturbed) return;
  if (!timed) series.untimed = outcome.time;
  series.last_turn_s = outcome.turn_s;
  if (timed) add_sample(series.samples, outcome.time);
}

std::vector<Workload> Job::workloads() const {
  std::vector<Workload> all{workload};
  for (const Series& series : others) all.push_back(series.workload);
  return all;
}

bool Job::is_full(const StoppingRule& rule) const {
  const auto has_all = [&](const Samples& taken) {
    return shardprof::is_full(taken.total_s.size(), rule);
  };
  return has_all(samples) && std::ranges::all_of(others, has_all, &Series::samples);
}

std::optional<double> Job::latest_time_s() const {
  const auto count = static_cast<std::ptrdiff_t>(samples.total_s.size() - older_samples);
  if (count == 0) return std::nullopt;
  return summarise({samples.in_stage_s().end() - count, samples.in_stage_s().end()}).p50;
}

namespace {

/// Gives it the samples that it has so far. False if it is complete.
bool take_up(Job& job, const Results& earlier) {
  const Rows& rows = job.as_layer ? earlier.layer_rows : earlier.range_rows;
  const auto row = rows.find(job.range);
  if (row == rows.end() || row->second.outdated || row->second.same_as) {
    if (earlier.failures.contains(job.range)) job.samples = earlier.failures.at(job.range).samples;
    return true;
  }
  job.samples = row->second.samples;
  for (const WorkloadPoint& point : row->second.points) {
    const auto series = std::ranges::find(job.others, point.workload(), &Series::workload);
    if (series != job.others.end())
      *series = {series->workload, point.samples, false, point.peak_bytes};
  }
  return !row->second.complete;
}

}  // namespace

std::vector<Job> plan_jobs(const Modes& modes, const LayerRange& layers,
                           const std::vector<Workload>& workloads, const Results* earlier) {
  std::vector<Job> jobs;
  std::set<LayerRange> ranges;
  const auto add = [&](const LayerRange& range, bool as_layer) {
    if (!as_layer && !ranges.insert(range).second) return;
    Job job{
        .range = range, .workload = workloads.at(0), .as_layer = as_layer, .as_range = !as_layer};
    for (const Workload& other : std::span(workloads).subspan(1)) job.others.push_back({other});
    if (earlier != nullptr && !take_up(job, *earlier)) return;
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

std::set<int> layers_of(const std::vector<Job>& jobs) {
  std::set<int> layers;
  for (const Job& job : jobs) {
    for (int layer = job.range.first; layer <= job.range.last; ++layer) layers.insert(layer);
  }
  return layers;
}

namespace {

std::vector<Shape> sample_shapes(const std::vector<TensorInfo>& tensors,
                                 const std::vector<TensorSpec>& specs, const Workload& workload) {
  std::vector<Shape> shapes;
  shapes.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorSpec* spec = specs.size() == tensors.size() ? &specs[i] : nullptr;
    shapes.push_back(sample_shape(tensors[i].sizes, workload.batch, spec));
  }
  return shapes;
}

/// The weights of the range that a layer outside it holds too.
SharedWeights shared_beyond(const LayerRange& range, const LayerFolder& model) {
  if (range.size() == 1) return model.layer(range.first).shared_weights;
  SharedWeights inside;
  SharedWeights outside;
  for (int layer = 1; layer <= model.size(); ++layer) {
    const SharedWeights& shared = model.layer(layer).shared_weights;
    (layer >= range.first && layer <= range.last ? inside : outside)
        .insert(shared.begin(), shared.end());
  }
  std::erase_if(inside, [&](const auto& entry) { return !outside.contains(entry.first); });
  return inside;
}

std::optional<double> median_of(const std::vector<double>& samples) {
  return samples.empty() ? std::nullopt : std::optional(summarise(samples).p50);
}

/// For a row or a point.
template <typename Measured>
Measured with_times(Measured measured, const Samples& samples) {
  measured.time_s = summarise(samples.total_s).p50;
  measured.compute_s = median_of(samples.compute_s);
  measured.copy_in_s = median_of(samples.copy_in_s);
  measured.copy_out_s = median_of(samples.copy_out_s);
  measured.launch_s = median_of(samples.launch_s);
  measured.device_s = median_of(samples.device_s);
  measured.experts_s = median_of(samples.experts_s);
  measured.samples = samples;
  return measured;
}

/// An encoder's or a tower's outputs cross a cut only with the prompt.
std::optional<std::uint64_t> uneven_prompt_bytes(const Job& job, const LayerFolder& model) {
  std::int64_t tokens = 0;
  for (const Workload& workload : job.workloads()) tokens = std::max(tokens, workload.tokens);
  std::uint64_t bytes = 0;
  for (const TensorSpec& spec : model.layer(job.range.last).outputs)
    bytes += bytes_at(spec, Workload::prefill(tokens));
  const bool is_even = !model.manifest.is_eager() || job.range.last == model.size() ||
                       bytes == tokens * total_bytes(job.outputs);
  return is_even ? std::nullopt : std::optional(bytes);
}

/// What only a decoder's row has.
void add_generation(Row& row, const Job& job, const LayerFolder& model) {
  if (model.manifest.gguf) {
    const TensorSpec& input = model.layer(job.range.first).inputs.at(0);
    row.shape_in = {sample_shape(sizes_at(input, job.workload), job.workload.batch, &input)};
    row.bytes_in = bytes_at(input, job.workload);
  }
  row.prompt_bytes_out = uneven_prompt_bytes(job, model);
  row.first_pass_s.reset();  // a prefill has come before it
  row.kv_bytes_per_token = 0;
  std::set<std::int64_t> windows;
  for (int layer = job.range.first; layer <= job.range.last; ++layer) {
    const LayerCache& cache = model.layer(layer).cache.value();
    *row.kv_bytes_per_token += cache.bytes_per_token();
    if (!model.manifest.gguf) row.state_bytes += cache.state_bytes;
    row.state_window = std::max(row.state_window, cache.state_window);
    if (!cache.tensors.empty()) windows.insert(cache.window);
    const std::optional<Experts>& experts = model.layer(layer).experts;
    if (model.manifest.gguf)
      row.expert_bytes = row.expert_bytes.value_or(0) + (experts ? experts->bytes() : 0);
    if (job.range.size() == 1) row.experts = experts;
  }
  row.kv_bytes_per_token = job.loaded.kv_bytes_per_token.value_or(*row.kv_bytes_per_token);
  row.state_bytes += job.loaded.state_bytes;
  row.compute_buffers = job.loaded.compute_buffers;
  if (windows.size() == 1 && *windows.begin() > 0) row.kv_window = *windows.begin();
  for (const Series& series : job.counted_others()) {
    if (series.samples.empty()) continue;
    const WorkloadPoint point{.phase = phase_of(series.workload),
                              .batch = series.workload.batch,
                              .context = series.workload.context,
                              .peak_bytes = series.peak_bytes,
                              .without_flash = series.workload.without_flash};
    row.points.push_back(with_times(point, series.samples));
  }
}

void add_training(Row& row, const Job& job) {
  const Samples& samples = job.counted_samples();
  std::vector<double> backward_s;
  for (std::size_t i = 0; i < std::min(samples.forward_s.size(), samples.in_stage_s().size()); ++i)
    backward_s.push_back(std::max(samples.in_stage_s()[i] - samples.forward_s[i], 0.0));
  row.forward_s = median_of(samples.forward_s).value_or(0);
  row.optimizer_s = median_of(samples.optimizer_s).value_or(0);
  row.insight.backward_s = median_of(backward_s).value_or(0);
  row.insight.saved_bytes = job.memory.saved_bytes;
  row.training = job.memory.training;
}

/// With `is_lone` it counts only the passes for one user, which come first.
std::optional<std::uint64_t> overhead_of(const Job& job, std::optional<std::uint64_t> idle_bytes,
                                         bool is_lone = false) {
  if (!idle_bytes) return std::nullopt;
  std::uint64_t pass_bytes = job.memory.figures.peak_bytes.value_or(0);
  for (const Series& series : job.counted_others()) {
    if (!is_lone || series.workload.batch == 1)
      pass_bytes = std::max(pass_bytes, series.peak_bytes);
  }
  if (job.memory.training)
    pass_bytes = std::max(pass_bytes, job.memory.training->optimizer_peak_bytes);
  // A worker maps its input twice.
  const std::uint64_t explained =
      *idle_bytes + job.loaded.memory_bytes + job.memory.set_aside_bytes + pass_bytes +
      2 * total_bytes(job.inputs) + (job.released ? job.released->compiled_bytes : 0);
  const std::uint64_t peak =
      (is_lone ? job.lone_rss_bytes : job.memory.figures.peak_rss_bytes).value_or(0);
  return peak - std::min(peak, explained);
}

/// A cache that grows is made anew for each pass, and a large one leaves gaps in the heap.
std::uint64_t batch_overhead_of(const Job& job, const LayerFolder& model,
                                std::optional<std::uint64_t> idle_bytes) {
  if (!model.manifest.is_eager() || !job.lone_rss_bytes || !idle_bytes) return 0;
  const std::uint64_t all = *overhead_of(job, idle_bytes);
  return all - std::min(all, *overhead_of(job, idle_bytes, true));
}

}  // namespace

Row row_of(const Job& job, const LayerFolder& model, const StoppingRule& rule,
           std::optional<std::uint64_t> idle_worker_bytes) {
  const LayerInfo& first = model.layer(job.range.first);
  Row row{
      .name = first.name,
      .heaviest_module = job.range.size() == 1 ? first.heaviest_module : "",
      .shape_in = sample_shapes(job.inputs, first.inputs, job.workload),
      .shape_out = sample_shapes(job.outputs, model.layer(job.range.last).outputs, job.workload),
      .memory_mb = static_cast<double>(job.loaded.memory_bytes) / 1e6,
      .complete = job.state == Job::State::done || job.is_full(rule),
      .weights_bytes = job.loaded.weights_bytes,
      .shared_weights = shared_beyond(job.range, model),
      .memory = job.memory.figures,
      .overhead_bytes = overhead_of(job, idle_worker_bytes),
      .batch_overhead_bytes = batch_overhead_of(job, model, idle_worker_bytes),
      .collectives = job.range.size() == 1 ? first.collectives : std::vector<Collective>(),
      .compiled_bytes = job.released ? std::optional(job.released->compiled_bytes) : std::nullopt,
      .bytes_in = total_bytes(job.inputs),
      .bytes_out = total_bytes(job.outputs),
      .load_s = job.loaded.seconds,
      .first_pass_s = job.first_pass_s,
      .warmup_passes = job.warmups_s.size(),
      .group = job.group,
      .insight = job.released ? Insight{job.released->phases, find_growth(job.released->held)}
                              : Insight{}};
  row.entry_s = median_of(job.entries_s);
  if (job.workload.generates()) add_generation(row, job, model);
  if (job.workload.trains()) add_training(row, job);
  if (const auto weights = model.model_weights(job.range))
    row = with_model_weights(std::move(row), *weights);
  if (job.is_pooled()) row.pool = job.pooled->pool;
  row = with_times(std::move(row), job.counted_samples());
  row.samples = job.samples;
  return row;
}

}  // namespace shardprof

#include "orchestrator/sweep/job_row.hpp"

#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

std::vector<Shape> sample_shapes(const std::vector<TensorInfo>& tensors,
                                 const std::vector<TensorSpec>& specs, int batch_size) {
  std::vector<Shape> shapes;
  shapes.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorSpec* spec = specs.size() == tensors.size() ? &specs[i] : nullptr;
    shapes.push_back(sample_shape(tensors[i].sizes, batch_size, spec));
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

std::optional<std::uint64_t> overhead_of(const Job& job, std::optional<std::uint64_t> idle_bytes) {
  if (!idle_bytes) return std::nullopt;
  // A worker maps its input twice.
  const std::uint64_t explained =
      *idle_bytes + job.loaded.memory_bytes + job.memory.peak_bytes + 2 * total_bytes(job.inputs);
  return job.memory.peak_rss_bytes - std::min(job.memory.peak_rss_bytes, explained);
}

}  // namespace

Row row_of(const Job& job, const LayerFolder& model, int batch_size, const StoppingRule& rule,
           std::optional<std::uint64_t> idle_worker_bytes) {
  const LayerInfo& first = model.layer(job.range.first);
  const auto on_device = [&](std::uint64_t DeviceUse::* field) {
    return job.memory.device ? std::optional(*job.memory.device.*field) : std::nullopt;
  };
  return {.name = first.name,
          .shape_in = sample_shapes(job.inputs, first.inputs, batch_size),
          .shape_out = sample_shapes(job.outputs, model.layer(job.range.last).outputs, batch_size),
          .memory_mb = static_cast<double>(job.loaded.memory_bytes) / 1e6,
          .time_s = summarise(job.samples.total_s).p50,
          .compute_s = median_of(job.samples.compute_s),
          .copy_in_s = median_of(job.samples.copy_in_s),
          .copy_out_s = median_of(job.samples.copy_out_s),
          .launch_s = median_of(job.samples.launch_s),
          .device_s = median_of(job.samples.device_s),
          .complete = job.state == Job::State::done || is_full(job.samples.total_s.size(), rule),
          .weights_bytes = job.loaded.weights_bytes,
          .shared_weights = shared_beyond(job.range, model),
          .peak_bytes = job.memory.peak_bytes,
          .peak_rss_bytes = job.memory.peak_rss_bytes,
          .overhead_bytes = overhead_of(job, idle_worker_bytes),
          .device_weights_bytes = job.loaded.device_weights_bytes,
          .device_peak_bytes = on_device(&DeviceUse::peak_bytes),
          .device_packed_bytes = job.loaded.device_packed_bytes,
          .device_reserved_bytes = on_device(&DeviceUse::reserved_bytes),
          .device_library_bytes = on_device(&DeviceUse::library_bytes),
          .bytes_in = total_bytes(job.inputs),
          .bytes_out = total_bytes(job.outputs),
          .load_s = job.loaded.seconds,
          .first_pass_s = job.first_pass_s,
          .warmup_passes = job.warmups_s.size(),
          .group = job.group,
          .samples = job.samples,
          .insight = job.released ? Insight{job.released->phases, find_growth(job.released->held)}
                                  : Insight{}};
}

}  // namespace shardprof

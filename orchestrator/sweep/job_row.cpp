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

}  // namespace

Row row_of(const Job& job, const LayerFolder& model, int batch_size, int iterations) {
  const LayerInfo& first = model.layer(job.range.first);
  return {.name = first.name,
          .shape_in = sample_shapes(job.inputs, first.inputs, batch_size),
          .shape_out = sample_shapes(job.outputs, model.layer(job.range.last).outputs, batch_size),
          .memory_mb = static_cast<double>(job.memory.resident_bytes) / 1e6,
          .time_s = summarise(job.samples_s).p50,
          .complete = std::ssize(job.samples_s) >= iterations,
          .weights_bytes = job.memory.weights_bytes,
          .shared_weights = shared_beyond(job.range, model),
          .bytes_in = total_bytes(job.inputs),
          .bytes_out = total_bytes(job.outputs),
          .samples_s = job.samples_s};
}

}  // namespace shardprof

#include "orchestrator/results/whole_profile.hpp"

#include "common/text.hpp"
#include "orchestrator/results/distinct_weights.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {
namespace {

double batch_bytes(const Results& results, const std::vector<Shape>& shapes,
                   const std::string& dtype) {
  const double elements = count_elements(shapes) * results.batch_size;
  return static_cast<double>(whole_bytes(elements * static_cast<double>(element_bytes(dtype))));
}

}  // namespace

std::string layers_where(const Results& results, bool (*test)(const Row*)) {
  std::vector<LayerRange> ranges;
  for (int layer = 1; layer <= results.layers; ++layer) {
    if (!test(results.layer_row(layer))) continue;
    if (ranges.empty() || ranges.back().last != layer - 1) ranges.push_back({layer, layer});
    ranges.back().last = layer;
  }
  return join(ranges, ", ", [](const LayerRange& range) { return to_string(range); });
}

std::string missing_layers(const Results& results) {
  return layers_where(results, [](const Row* row) { return row == nullptr; });
}

Results read_whole_profile(const fs::path& path) {
  Results results = read_results(path);
  const std::string missing = missing_layers(results);
  const std::string unfinished =
      layers_where(results, [](const Row* row) { return row != nullptr && !row->is_finished(); });
  std::vector<std::string> lacks;
  if (!missing.empty()) lacks.push_back("missing: " + missing);
  if (!unfinished.empty()) lacks.push_back("unfinished: " + unfinished);
  if (lacks.empty()) return results;
  throw Error(path.string() + " is incomplete (" + join(lacks, "; ") +
              "); run `shardprof profile` or `fleet` on it again, or merge in the other parts");
}

double count_elements(const std::vector<Shape>& shapes) {
  double elements = 0;
  for (const Shape& shape : shapes) {
    double product = 1;
    for (const std::int64_t size : shape) product *= static_cast<double>(size);
    elements += product;
  }
  return elements;
}

double output_bytes(const Results& results, const Row& row) {
  if (row.bytes_out) return static_cast<double>(*row.bytes_out);
  // PipeEdge records only the type of the input. After token ids come its floats.
  return batch_bytes(results, row.shape_out,
                     results.dtype == "torch.int64" ? "torch.float32" : results.dtype);
}

std::vector<double> bytes_at_cuts(const Results& whole) {
  const Row& first = *whole.layer_row(1);
  std::vector<double> cuts{first.bytes_in ? static_cast<double>(*first.bytes_in)
                                          : batch_bytes(whole, first.shape_in, whole.dtype)};
  for (const auto& [range, row] : whole.layer_rows) cuts.push_back(output_bytes(whole, row));
  return cuts;
}

}  // namespace shardprof

#include "orchestrator/results/sums.hpp"

#include <ranges>

#include "common/text.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {
namespace {

template <typename Layers>
LayerSum sum_over(const Results& results, const Layers& layers) {
  LayerSum sum;
  DistinctWeights memory;
  StageTime stage;
  for (const int layer : layers) {
    const Row* row = results.layer_row(layer);
    if (row == nullptr) continue;
    ++sum.layers;
    sum.time_s += row->in_stage_s();
    stage.add(row->in_stage_s(), row->queued());
    memory.add(whole_bytes(row->memory_mb * 1e6), row->shared_weights);
  }
  sum.stage_s = stage.seconds();
  sum.memory_bytes = memory.bytes();
  return sum;
}

double batch_bytes(const Results& results, const std::vector<Shape>& shapes,
                   const std::string& dtype) {
  const double elements = count_elements(shapes) * results.batch_size;
  return static_cast<double>(whole_bytes(elements * static_cast<double>(element_bytes(dtype))));
}

}  // namespace

LayerSum sum_layers(const Results& results, const LayerRange& range) {
  return sum_over(results, std::views::iota(range.first, range.last + 1));
}

LayerSum sum_chosen_layers(const Results& results, const std::set<int>& layers) {
  return sum_over(results, layers);
}

Results as_measured(Results results) {
  for (Rows* rows : {&results.layer_rows, &results.range_rows}) {
    for (auto& [range, row] : *rows) row = as_measured(std::move(row));
  }
  return results;
}

std::vector<ModelPart> find_parts(const Results& results) {
  std::vector<ModelPart> parts;
  std::map<std::string, std::size_t> places;
  for (const auto& [range, row] : results.layer_rows) {
    std::string module;
    for (const std::string& word : split(row.name, '.')) {
      module += (module.empty() ? "" : ".") + word;
      const auto [place, is_new] = places.try_emplace(module, parts.size());
      if (is_new) parts.push_back({module});
      parts[place->second].layers.insert(range.first);
    }
  }
  std::set<std::set<int>> seen;
  std::erase_if(parts, [&](const ModelPart& part) {
    return part.name.empty() || part.layers.size() < 2 ||
           std::ssize(part.layers) == results.layers || !seen.insert(part.layers).second;
  });
  for (ModelPart& part : parts) part.sum = sum_over(results, part.layers);
  return parts;
}

std::vector<Drift> find_drifts(const Results& results) {
  // Each run counts its groups from 1, so it takes the time too to tell them apart.
  std::map<int, std::set<std::pair<double, int>>> groups_of;
  for (const Rows* rows : {&results.layer_rows, &results.range_rows}) {
    for (const auto& [range, row] : *rows) {
      if (!row.group) continue;
      groups_of[row.group->reference_layer].emplace(row.group->reference_s, row.group->number);
    }
  }
  std::vector<Drift> drifts;
  for (const auto& [layer, groups] : groups_of) {
    if (groups.size() < 2) continue;
    drifts.push_back(
        {layer, static_cast<int>(groups.size()), groups.begin()->first, groups.rbegin()->first});
  }
  return drifts;
}

std::vector<LayerRange> runs_of(const std::set<int>& layers) {
  std::vector<LayerRange> ranges;
  for (const int layer : layers) {
    if (ranges.empty() || ranges.back().last != layer - 1) ranges.push_back({layer, layer});
    ranges.back().last = layer;
  }
  return ranges;
}

std::string layers_where(const Results& results, bool (*test)(const Row*)) {
  std::set<int> layers;
  for (int layer = 1; layer <= results.layers; ++layer) {
    if (test(results.layer_row(layer))) layers.insert(layer);
  }
  return join(runs_of(layers), ", ", [](const LayerRange& range) { return to_string(range); });
}

std::string missing_layers(const Results& results) {
  return layers_where(results, [](const Row* row) { return row == nullptr; });
}

void check_whole(const Results& results, const fs::path& path) {
  const std::string missing = missing_layers(results);
  const std::string unfinished =
      layers_where(results, [](const Row* row) { return row != nullptr && !row->is_finished(); });
  std::vector<std::string> lacks;
  if (!missing.empty()) lacks.push_back("missing: " + missing);
  if (!unfinished.empty()) lacks.push_back("unfinished: " + unfinished);
  if (lacks.empty()) return;
  throw Error(path.string() + " is incomplete (" + join(lacks, "; ") +
              "); run `shardprof profile` or `fleet` on it again, or merge in the other parts");
}

Results read_whole_profile(const fs::path& path) {
  Results results = read_results(path);
  check_whole(results, path);
  return results;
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
  // A file of bare rows has only the type of the input. After token ids come floats.
  return batch_bytes(results, row.shape_out,
                     results.dtype == "torch.int64" ? "torch.float32" : results.activation_dtype());
}

std::vector<double> bytes_at_cuts(const Results& whole) {
  const Row& first = *whole.layer_row(1);
  std::vector<double> cuts{first.bytes_in
                               ? static_cast<double>(*first.bytes_in)
                               : batch_bytes(whole, first.shape_in, whole.activation_dtype())};
  for (const auto& [range, row] : whole.layer_rows) cuts.push_back(output_bytes(whole, row));
  return cuts;
}

}  // namespace shardprof

// A results file in memory. docs/formats.md describes the file.
//
// Each part keeps the node that it was read from, and is written over that node, so keys that this
// release does not know stay where they were.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "common/manifest.hpp"
#include "common/pass.hpp"
#include "common/text.hpp"
#include "orchestrator/io/yaml.hpp"
#include "orchestrator/results/insight.hpp"
#include "orchestrator/results/layer_range.hpp"
#include "orchestrator/results/timeline.hpp"

namespace shardprof {

/// "cuda" of "cuda:1".
inline std::string device_kind(const std::string& device) {
  return lower_case(device.substr(0, device.find(':')));
}

/// Seconds per pass, in the order taken. The parts are there only on an accelerator.
struct Samples {
  std::vector<double> total_s;
  std::vector<double> compute_s;
  std::vector<double> copy_in_s;
  std::vector<double> copy_out_s;
  // Of the passes that could be queued; see `QueuedTime`.
  std::vector<double> launch_s;
  std::vector<double> device_s;

  /// Of what a stage does for the layer.
  const std::vector<double>& in_stage_s() const { return compute_s.empty() ? total_s : compute_s; }
  bool operator==(const Samples&) const = default;
};

/// Where a sweep took several groups of workers: the row's, and how fast the machine was then.
struct Group {
  int number = 0;
  int reference_layer = 0;
  double reference_s = 0;
};

/// A file need not have the optional fields, and PipeEdge's have none of them.
struct Row {
  std::string name;
  std::vector<Shape> shape_in;
  std::vector<Shape> shape_out;
  double memory_mb = 0;
  double time_s = 0;
  std::optional<double> compute_s;
  std::optional<double> copy_in_s;
  std::optional<double> copy_out_s;
  std::optional<double> launch_s;
  std::optional<double> device_s;
  bool complete = true;
  bool outdated = false;  // --force has chosen it, and has yet to replace it
  std::optional<std::uint64_t> weights_bytes;
  SharedWeights shared_weights;
  std::optional<std::uint64_t> peak_bytes;
  std::optional<std::uint64_t> peak_rss_bytes;
  std::optional<std::uint64_t> overhead_bytes;
  std::optional<std::uint64_t> device_weights_bytes;
  std::optional<std::uint64_t> device_peak_bytes;
  std::optional<std::uint64_t> device_packed_bytes;
  std::optional<std::uint64_t> device_reserved_bytes;
  std::optional<std::uint64_t> device_library_bytes;
  std::optional<std::uint64_t> bytes_in;
  std::optional<std::uint64_t> bytes_out;
  std::optional<double> load_s;
  std::optional<double> first_pass_s;
  std::optional<std::uint64_t> warmup_passes;
  std::optional<Group> group;
  std::string host;  // in a fleet, the one that measured it
  Samples samples;
  Insight insight;
  yaml::Node source;

  /// What a sum over layers takes, since a stage copies nothing between its layers.
  double in_stage_s() const { return compute_s.value_or(time_s); }
  std::optional<QueuedTime> queued() const {
    return launch_s && device_s ? std::optional(QueuedTime{*launch_s, *device_s}) : std::nullopt;
  }
  /// For schedulers that can only add times up, where `StageTime` would let layers overlap.
  double additive_s() const {
    return queued() ? std::min(in_stage_s(), std::max(*launch_s, *device_s)) : in_stage_s();
  }
  bool is_finished() const { return complete && !outdated; }
  /// Greater for a row that has got further.
  auto progress() const { return std::tuple(!outdated, complete, samples.total_s.size()); }
  bool from_pipeedge() const { return !weights_bytes && samples.total_s.empty(); }
};

/// What a run gave to the layer at which it started.
struct Inputs {
  std::vector<TensorSpec> tensors;
  std::vector<TensorSpec> shapes;  // as typed, if any were
  std::string file;                // empty where they are generated
  std::string sha256;              // of the file
  yaml::Node source;

  bool are_given() const { return !shapes.empty() || !file.empty(); }
};

struct Failure {
  std::string cause;
  Samples samples;  // taken before it, for a later run to top up
  yaml::Node source;
};

using Rows = std::map<LayerRange, Row>;

struct Results {
  std::string model_name;
  std::string dtype;
  int batch_size = 0;
  int layers = 0;
  yaml::Node system = yaml::map();
  yaml::Node settings = yaml::map();  // all but `inputs` and `labels`
  yaml::Node labels = yaml::map();
  yaml::Node runtime = yaml::map();
  std::map<int, Inputs> inputs;      // by starting layer
  std::vector<Structure> structure;  // one per layer, or none
  Rows layer_rows;
  Rows range_rows;
  std::map<LayerRange, Failure> failures;
  Timeline timeline;  // of the latest run that took one
  yaml::Node source;

  bool has_measurements() const {
    const auto has_samples = [](const auto& entry) {
      return !entry.second.samples.total_s.empty();
    };
    return !layer_rows.empty() || !range_rows.empty() || std::ranges::any_of(failures, has_samples);
  }
  std::string kind_of_device() const { return device_kind(settings.text_or("device", "cpu")); }
  bool is_accelerated() const { return kind_of_device() != "cpu"; }
  bool has_row(const LayerRange& range) const {
    return layer_rows.contains(range) || range_rows.contains(range);
  }
  const Row* layer_row(int layer) const {
    const auto found = layer_rows.find({layer, layer});
    return found == layer_rows.end() ? nullptr : &found->second;
  }
};

}  // namespace shardprof

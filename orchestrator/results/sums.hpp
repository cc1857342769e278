// What the rows of single layers say of several layers together.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <vector>

#include "common/manifest.hpp"
#include "common/measurements.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

/// Sums bytes over layers, with a weight that several of them hold counted once.
class DistinctWeights {
 public:
  /// `bytes` includes the layer's shared weights.
  void add(std::uint64_t bytes, const SharedWeights& shared) {
    for (const auto& [id, size] : shared) {
      if (!seen_.insert(id).second) bytes -= std::min(bytes, size);
    }
    bytes_ += bytes;
  }

  std::uint64_t bytes() const { return bytes_; }

 private:
  std::set<std::string> seen_;
  std::uint64_t bytes_ = 0;
};

/// The time of layers that run one after another, from an idle device to an idle device.
///
/// The host queues a layer's kernels while the device still runs those of earlier layers. So a
/// layer is done when the device has got through it, but no sooner than it would be if the device
/// had been idle when the host came to it.
class StageTime {
 public:
  /// `alone_s` is the layer's time on an idle device. Without `queued`, the host waits for it.
  void add(double alone_s, const std::optional<QueuedTime>& queued) {
    if (!queued) {
      host_s_ = device_s_ += alone_s;
      return;
    }
    device_s_ = std::max(device_s_ + std::min(queued->device_s, alone_s), host_s_ + alone_s);
    host_s_ += std::min(queued->launch_s, alone_s);
  }

  double seconds() const { return device_s_; }

 private:
  double host_s_ = 0;
  double device_s_ = 0;
};

struct LayerSum {
  int layers = 0;                  // that have a row
  double time_s = 0;               // without copies to and from the device
  double stage_s = 0;              // the same as one stage, where a device overlaps them
  std::uint64_t memory_bytes = 0;  // with shared weights once
};

LayerSum sum_layers(const Results& results, const LayerRange& range);
LayerSum sum_chosen_layers(const Results& results, const std::set<int>& layers);

/// With the weights that the workers held in each row, and not the model's own.
Results as_measured(Results results);

/// A module at which several layers start, but not all, such as the encoder.
struct ModelPart {
  std::string name;
  std::set<int> layers;
  LayerSum sum;
};

/// In the model's order, each before those within it. Of modules with the same layers, only the
/// outermost is a part.
std::vector<ModelPart> find_parts(const Results& results);

/// How a reference layer's time differed between the groups of workers that it ran in.
struct Drift {
  int reference_layer = 0;
  int groups = 0;
  double least_s = 0;
  double most_s = 0;

  double share() const { return least_s > 0 ? most_s / least_s - 1 : 0; }
};

/// One for each layer that was the reference in two groups or more.
std::vector<Drift> find_drifts(const Results& results);

// Results with a finished row for every layer, as schedulers need them.

/// The layers as ranges, in order.
std::vector<LayerRange> runs_of(const std::set<int>& layers);
/// "layer 3, layers 5-7": those that pass the test, which gets each layer's row or null.
std::string layers_where(const Results& results, bool (*test)(const Row*));
/// Empty if every layer has a row.
std::string missing_layers(const Results& results);

/// Throws, listing the layers that are missing or unfinished.
Results read_whole_profile(const fs::path& path);
/// The same check, of results that have been read from there.
void check_whole(const Results& results, const fs::path& path);

/// Per sample.
double count_elements(const std::vector<Shape>& shapes);

/// Of one batch, by its shapes where the row does not say.
double output_bytes(const Results& results, const Row& row);

/// Of one batch: what enters layer 1, then what leaves each layer.
std::vector<double> bytes_at_cuts(const Results& whole);

}  // namespace shardprof

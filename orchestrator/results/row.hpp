// A row: the measurements of one layer or range of layers. docs/formats.md describes its keys.
#pragma once

#include <algorithm>
#include <compare>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/manifest.hpp"
#include "common/measurements.hpp"
#include "orchestrator/base/yaml.hpp"

namespace shardprof {

/// Layers `first` to `last`, counted from 1, both included.
struct LayerRange {
  int first = 0;
  int last = 0;

  int size() const { return last - first + 1; }
  auto operator<=>(const LayerRange&) const = default;

  static constexpr auto fields() {
    return std::tuple{
        field::required("layer_start", &LayerRange::first).within(1, limits::layers),
        field::required("layer_end", &LayerRange::last).within(1, limits::layers),
    };
  }
};

/// "3" or "3-7".
inline std::string layers_cell(const LayerRange& range) {
  return std::to_string(range.first) + (range.size() == 1 ? "" : "-" + std::to_string(range.last));
}

/// "layer 3" or "layers 3-7".
inline std::string to_string(const LayerRange& range) {
  return (range.size() == 1 ? "layer " : "layers ") + layers_cell(range);
}

/// All the calls of one operator in one pass.
struct Operator {
  std::string name;
  std::string kind;  // its class among the hot paths
  std::uint64_t calls = 0;
  double self_s = 0;
  double total_s = 0;
  double device_s = 0;  // of the kernels that it launches itself
  std::uint64_t flops = 0;
  // Of the calls that take longest together:
  std::vector<Shape> input_shapes;
  std::string module;

  /// What ranks it.
  std::pair<double, double> cost() const { return {device_s, self_s}; }

  static constexpr auto fields() {
    return std::tuple{
        field::required("name", &Operator::name),
        field::always("class", &Operator::kind),
        field::always("calls", &Operator::calls),
        field::always("self_time", &Operator::self_s),
        field::always("total_time", &Operator::total_s),
        field::always("device_time", &Operator::device_s),
        field::always("flops", &Operator::flops),
        field::always("input_shapes", &Operator::input_shapes),
        field::always("module", &Operator::module),
    };
  }
};

struct Operators {
  std::vector<Operator> top;
  std::uint64_t count = 0;  // of which those are the top
  std::uint64_t flops = 0;
  std::vector<std::string> uncounted;  // operators whose work is not in `flops`
  std::map<std::string, double> seconds_by_kind;
  std::optional<double> gflops_per_s;  // for other readers; it is worked out anew on each save

  static constexpr auto fields() {
    return std::tuple{
        field::always("flops", &Operators::flops),
        field::optional("flops_leave_out", &Operators::uncounted),
        field::optional("gflops_per_s", &Operators::gflops_per_s)
            .spelled([](const yaml::Node&) { return std::optional<double>(); }, nullptr),
        field::always("op_classes", &Operators::seconds_by_kind),
        field::always("op_count", &Operators::count),
        field::required("ops", &Operators::top),
    };
  }
};

struct Growth {
  double bytes_per_pass = 0;
  bool is_steady = false;

  static constexpr auto fields() {
    return std::tuple{
        field::required("growth_per_pass_bytes", &Growth::bytes_per_pass).rounded(0),
        field::required("leaking", &Growth::is_steady),
    };
  }
};

/// Empty with too few passes to tell.
std::optional<Growth> find_growth(std::vector<HeldBytes> held);

/// The parts of a row that explain its time and memory.
struct Insight {
  std::optional<MemoryPhases> phases;
  std::optional<Growth> growth;
  std::optional<Operators> operators;
  std::vector<TensorPhase> tensors;
  std::optional<double> backward_s;
  std::optional<std::uint64_t> saved_bytes;

  bool leaks() const { return growth && growth->is_steady; }
  /// Takes what was found apart from the timed passes, where this lacks it.
  void fill_from(const Insight& other);
  /// Over a pass of that length; empty unless all the FLOPs are known.
  std::optional<double> gflops_per_s(double pass_s) const;

  static constexpr auto fields() {
    return std::tuple{
        field::optional("backward_time", &Insight::backward_s),
        field::optional("saved_bytes", &Insight::saved_bytes),
        field::optional("memory_phases", &Insight::phases),
        field::inlined(&Insight::growth),
        field::inlined(&Insight::operators),
        field::optional("tensors", &Insight::tensors),
    };
  }
};

/// Seconds per pass, in the order taken. The parts are there only on an accelerator.
struct Samples {
  std::vector<double> total_s;
  std::vector<double> compute_s;
  std::vector<double> copy_in_s;
  std::vector<double> copy_out_s;
  // Of the passes that could be queued; see `QueuedTime`.
  std::vector<double> launch_s;
  std::vector<double> device_s;
  // In training; see `TrainingTime`.
  std::vector<double> forward_s;
  std::vector<double> optimizer_s;
  std::vector<double> experts_s;

  /// Of what a stage does for the layer.
  const std::vector<double>& in_stage_s() const { return compute_s.empty() ? total_s : compute_s; }
  bool empty() const { return total_s.empty(); }
  bool operator==(const Samples&) const = default;

  static constexpr auto fields() {
    return std::tuple{
        field::optional("samples", &Samples::total_s),
        field::optional("compute_samples", &Samples::compute_s),
        field::optional("copy_in_samples", &Samples::copy_in_s),
        field::optional("copy_out_samples", &Samples::copy_out_s),
        field::optional("launch_samples", &Samples::launch_s),
        field::optional("device_samples", &Samples::device_s),
        field::optional("forward_samples", &Samples::forward_s),
        field::optional("optimizer_samples", &Samples::optimizer_s),
        field::optional("expert_samples", &Samples::experts_s),
    };
  }
};

/// Those of `Samples`, and of their statistics.
const std::vector<std::string>& timing_keys();
/// Empty if the node has no samples.
Samples read_timing(const yaml::Node& node);
/// With their statistics.
yaml::Node write_timing(const Samples& samples);

inline std::string phase_of(const Workload& workload) {
  return workload.kind == Workload::Kind::prefill ? "prefill" : "decode";
}

/// In generation: a row's figures under another workload than its main one.
struct WorkloadPoint {
  std::string phase;
  std::int64_t batch = 1;
  std::int64_t context = 0;  // of a prefill: the prompt's length
  double time_s = 0;
  std::optional<double> compute_s;
  std::optional<double> copy_in_s;
  std::optional<double> copy_out_s;
  std::optional<double> launch_s;
  std::optional<double> device_s;
  std::optional<double> experts_s;
  std::uint64_t peak_bytes = 0;
  Samples samples;
  bool without_flash = false;

  Workload workload() const {
    Workload own =
        phase == "prefill" ? Workload::prefill(context) : Workload::decode(batch, context);
    own.without_flash = without_flash;
    return own;
  }

  static constexpr auto fields() {
    return std::tuple{
        field::required("phase", &WorkloadPoint::phase).one_of("prefill decode"),
        field::required("batch", &WorkloadPoint::batch).within(1, limits::users),
        field::required("context", &WorkloadPoint::context).within(1, limits::tokens),
        field::optional("without_flash_attention", &WorkloadPoint::without_flash),
        field::required("time", &WorkloadPoint::time_s),
        field::optional("compute_time", &WorkloadPoint::compute_s),
        field::optional("copy_in_time", &WorkloadPoint::copy_in_s),
        field::optional("copy_out_time", &WorkloadPoint::copy_out_s),
        field::optional("launch_time", &WorkloadPoint::launch_s),
        field::optional("device_time", &WorkloadPoint::device_s),
        field::optional("expert_time", &WorkloadPoint::experts_s),
        field::required("peak_bytes", &WorkloadPoint::peak_bytes),
        field::inlined(&WorkloadPoint::samples),
    };
  }
};

/// Where a sweep took several groups of workers: the row's, and how fast the machine was then.
struct Group {
  int number = 0;
  int reference_layer = 0;
  double reference_s = 0;

  static constexpr auto fields() {
    return std::tuple{
        field::required("number", &Group::number).within(1, std::numeric_limits<int>::max()),
        field::required("reference_layer", &Group::reference_layer).within(1, limits::layers),
        field::required("reference_time", &Group::reference_s),
    };
  }
};

/// Layers that do the same work, and whose samples together give each of them its times.
struct Pool {
  int first_layer = 0;
  int layers = 0;
  double margin = 0;   // This is that of the main time, as a share of it.
  double scatter = 0;  // It is the standard deviation of the layers' own medians, likewise.

  static constexpr auto fields() {
    return std::tuple{
        field::required("first_layer", &Pool::first_layer).within(1, limits::layers),
        field::required("layers", &Pool::layers).within(2, limits::layers),
        field::required("margin", &Pool::margin).rounded(4),
        field::required("scatter", &Pool::scatter).rounded(4),
    };
  }
};

inline double read_factor(const yaml::Node& node) {
  const double factor = node.as_quantity();
  if (factor == 0) throw yaml::BadValue(node.line, "a factor must be above 0");
  return factor;
}

/// By how much a layer's time changes in a stage. With one stage it is against the row's own time.
/// With more, all at work on one machine, it is against one.
struct Factor {
  int stages = 1;
  // In generation:
  std::string phase;
  std::int64_t batch = 0;

  double factor = 1;
  double error = 0;  // the standard error that it shares with the other layers'
  /// Files of format 1 and 2 may have the layer's time within whole passes here, by period. It then
  /// shows the variation in place of the row's own samples.
  std::vector<double> samples_s;

  bool operator==(const Factor&) const = default;
  static constexpr auto fields() {
    return std::tuple{
        field::required("stages", &Factor::stages).within(1, limits::hosts),
        field::optional("phase", &Factor::phase).one_of("prefill decode"),
        field::optional("batch", &Factor::batch).within(1, limits::users),
        field::required("factor", &Factor::factor).rounded(4).spelled(read_factor, nullptr),
        field::always("error", &Factor::error).rounded(4),
        field::optional("samples", &Factor::samples_s),
    };
  }
};

inline std::string layer_label(const std::string& name, const std::string& heaviest) {
  const bool is_within = heaviest.empty() || heaviest == name || heaviest.starts_with(name + ".");
  return is_within ? name : name + " + " + heaviest;
}

/// A file need not have the optional fields.
struct Row {
  std::string name;
  std::string heaviest_module;
  std::optional<int> same_as;  // the layer whose figures these are, if this one was not measured
  std::vector<Shape> shape_in;
  std::vector<Shape> shape_out;
  double memory_mb = 0;
  double time_s = 0;
  std::optional<double> compute_s;
  std::optional<double> copy_in_s;
  std::optional<double> copy_out_s;
  std::optional<double> launch_s;
  std::optional<double> device_s;
  std::optional<double> experts_s;
  bool complete = true;
  bool outdated = false;  // a run with --force is to measure it again
  bool refined = false;   // it is a range that `plan --refine` has measured, later than the layers
  std::optional<std::uint64_t> weights_bytes;
  SharedWeights shared_weights;
  std::uint64_t unused_bytes = 0;  // the part of the weights that the pass never reads
  /// What the worker held in place of `weights_bytes`, where that differs.
  std::optional<std::uint64_t> measured_weights_bytes;
  MemoryFigures memory;
  std::optional<std::uint64_t> overhead_bytes;
  std::uint64_t batch_overhead_bytes = 0;  // This part of it came only with the larger batches.
  std::vector<Collective> collectives;     // Its times leave these out.
  std::optional<std::uint64_t> compiled_bytes;
  std::optional<std::uint64_t> bytes_in;
  std::optional<std::uint64_t> bytes_out;
  std::optional<double> load_s;
  std::optional<double> first_pass_s;
  /// A stage of eager layers that starts with this one spends so long on getting there.
  std::optional<double> entry_s;
  std::optional<std::uint64_t> warmup_passes;
  std::optional<Group> group;
  std::optional<Pool> pool;
  std::string host;  // in a fleet, the one that measured it
  Samples samples;
  Insight insight;
  std::vector<Factor> factors;
  // Only in generation:
  std::optional<std::uint64_t> kv_bytes_per_token;
  std::optional<std::int64_t> kv_window;
  std::uint64_t state_bytes = 0;
  std::int64_t state_window = 0;  // See `LayerCache`.
  /// What the whole prompt sends on, unless that is `bytes_out` for each of its tokens.
  std::optional<std::uint64_t> prompt_bytes_out;
  std::vector<ComputeBuffer> compute_buffers;
  std::optional<std::uint64_t> expert_bytes;
  std::optional<Experts> experts;
  std::vector<WorkloadPoint> points;
  // Only in training, where the insight has the backward time and the saved bytes:
  std::optional<double> forward_s;
  std::optional<double> optimizer_s;
  std::optional<TrainingMemory> training;
  yaml::Node other;

  /// What a sum over layers takes, since a stage copies nothing between its layers.
  double in_stage_s() const { return compute_s.value_or(time_s); }
  /// How far the true median may be from that, as a share of it.
  double margin() const;
  std::optional<QueuedTime> queued() const {
    return launch_s && device_s ? std::optional(QueuedTime{*launch_s, *device_s}) : std::nullopt;
  }
  /// For schedulers that can only add times up, where `StageTime` would let layers overlap.
  double additive_s() const {
    return queued() ? std::min(in_stage_s(), std::max(*launch_s, *device_s)) : in_stage_s();
  }
  bool is_finished() const { return complete && !outdated; }
  /// Greater for a row that has got further.
  auto progress() const {
    return std::tuple(!outdated, !same_as, complete, same_as ? 0 : samples.total_s.size());
  }
  /// Whether it is another profiler's, with only shapes, a time and a memory.
  bool is_bare() const { return !weights_bytes && samples.total_s.empty(); }

  /// With the heaviest module, if that is not the one that it starts at or a part of it.
  std::string label() const { return layer_label(name, heaviest_module); }

  static constexpr std::array more_keys{"layer", "layer_start", "layer_end"};
  static constexpr auto fields() {
    return std::tuple{
        field::optional("name", &Row::name),
        field::optional("heaviest_module", &Row::heaviest_module),
        field::optional("same_as", &Row::same_as).within(1, limits::layers),
        field::required("shape_in", &Row::shape_in),
        field::required("shape_out", &Row::shape_out),
        field::required("memory", &Row::memory_mb),
        field::required("time", &Row::time_s),
        field::optional("compute_time", &Row::compute_s),
        field::optional("copy_in_time", &Row::copy_in_s),
        field::optional("copy_out_time", &Row::copy_out_s),
        field::optional("launch_time", &Row::launch_s),
        field::optional("device_time", &Row::device_s),
        field::optional("expert_time", &Row::experts_s),
        field::always("complete", &Row::complete).unless([](const Row& row) {
          return row.is_bare() && row.complete;
        }),
        field::optional("outdated", &Row::outdated),
        field::optional("refined", &Row::refined),
        field::optional("weights_bytes", &Row::weights_bytes),
        field::always("shared_weights", &Row::shared_weights).unless([](const Row& row) {
          return !row.weights_bytes && row.shared_weights.empty();
        }),
        field::optional("expert_bytes", &Row::expert_bytes),
        field::optional("experts", &Row::experts),
        field::optional("unused_bytes", &Row::unused_bytes),
        field::optional("measured_weights_bytes", &Row::measured_weights_bytes),
        field::inlined(&Row::memory),
        field::optional("overhead_bytes", &Row::overhead_bytes),
        field::optional("batch_overhead_bytes", &Row::batch_overhead_bytes),
        field::optional("collectives", &Row::collectives),
        field::optional("bytes_in", &Row::bytes_in),
        field::optional("bytes_out", &Row::bytes_out),
        field::optional("load_time", &Row::load_s),
        field::optional("first_pass_time", &Row::first_pass_s),
        field::optional("entry_time", &Row::entry_s),
        field::optional("compiled_bytes", &Row::compiled_bytes),
        field::optional("kv_bytes_per_token", &Row::kv_bytes_per_token),
        field::optional("kv_window", &Row::kv_window).within(1, limits::tokens),
        field::optional("state_bytes", &Row::state_bytes),
        field::optional("state_window", &Row::state_window).within(1, limits::tokens),
        field::optional("prompt_bytes_out", &Row::prompt_bytes_out),
        field::optional("compute_buffers", &Row::compute_buffers),
        field::optional("forward_time", &Row::forward_s),
        field::optional("optimizer_time", &Row::optimizer_s),
        field::inlined(&Row::training),
        field::optional("warmup_passes", &Row::warmup_passes),
        field::optional("group", &Row::group),
        field::optional("pool", &Row::pool),
        field::optional("measured_on", &Row::host),
        field::optional("timing", &Row::samples).spelled(read_timing, write_timing),
        field::optional("points", &Row::points),
        field::optional("factors", &Row::factors),
        field::inlined(&Row::insight),
    };
  }
};

/// Gives a measured row the model's own weights, and changes its memory by the difference.
Row with_model_weights(Row row, const ModelWeights& weights);
/// Undoes that.
Row as_measured(Row row);

}  // namespace shardprof

// A results file in memory. docs/formats.md describes the file.
#pragma once

#include "common/runtimes.hpp"
#include "common/text.hpp"
#include "orchestrator/base/stored.hpp"
#include "orchestrator/results/generation.hpp"
#include "orchestrator/results/row.hpp"
#include "orchestrator/results/training.hpp"
#include "orchestrator/results/trial.hpp"

namespace shardprof {

/// The machine during a sweep, as seen from outside the workers.
struct Moment {
  double time_s = 0;  // since the sweep began
  LayerRange layers;  // of the worker whose turn it was
  std::string phase;
  double busy_cpus = 0;  // on average since the moment before
  double process_bytes = 0;
  double system_bytes = 0;
  std::optional<double> gpu_percent;
  std::optional<double> gpu_bytes;

  static constexpr auto fields() {
    return std::tuple{
        field::required("time", &Moment::time_s).rounded(3),
        field::inlined(&Moment::layers),
        field::required("phase", &Moment::phase),
        field::required("busy_cpus", &Moment::busy_cpus).rounded(3),
        field::required("process_bytes", &Moment::process_bytes).rounded(0),
        field::required("system_bytes", &Moment::system_bytes).rounded(0),
        field::always("gpu_percent", &Moment::gpu_percent).rounded(3),
        field::always("gpu_bytes", &Moment::gpu_bytes).rounded(0),
    };
  }
};

using Timeline = std::vector<Moment>;

/// "cuda" of "cuda:1".
inline std::string device_kind(const std::string& device) {
  return lower_case(device.substr(0, device.find(':')));
}

/// The hardware and software that results were measured on.
struct System {
  Recorded<std::string> cpu;
  Recorded<std::string> architecture;
  Recorded<std::int64_t> cores;
  Recorded<std::uint64_t> memory_bytes;
  Recorded<std::string> os;
  Recorded<std::string> cpu_capability;
  Recorded<std::string> cpu_governor;
  Recorded<std::string> accelerator;
  Recorded<std::uint64_t> accelerator_memory_bytes;
  Recorded<std::string> driver;
  Recorded<std::string> libtorch;
  Recorded<std::string> llama_cpp;
  Recorded<std::string> blas;
  Recorded<std::string> shardprof;
  yaml::Node other;

  static constexpr auto fields() {
    return std::tuple{
        field::optional("cpu", &System::cpu).must_match("CPU"),
        field::optional("architecture", &System::architecture).must_match("architecture"),
        field::optional("cores", &System::cores).must_match("cores"),
        field::optional("memory_bytes", &System::memory_bytes),
        field::optional("os", &System::os),
        field::optional("cpu_capability", &System::cpu_capability).may_change_times(),
        field::optional("cpu_governor", &System::cpu_governor).may_change_times(),
        field::optional("accelerator", &System::accelerator).must_match("accelerator"),
        field::optional("accelerator_memory_bytes", &System::accelerator_memory_bytes),
        field::optional("driver", &System::driver).may_change_times(),
        field::optional("libtorch", &System::libtorch).may_change_times(),
        field::optional("llama_cpp", &System::llama_cpp).may_change_times(),
        field::optional("blas", &System::blas).may_change_times(),
        field::optional("shardprof", &System::shardprof),
    };
  }
};

Recorded<std::string> read_device(const yaml::Node& node);

/// Starts the hash of layers that refer to their weights. It says nothing of one of layers that
/// hold theirs, so the commit and each layer's size are compared instead.
constexpr std::string_view reference_hash_prefix = "ref-";

/// What a run was told or chose. The file has the labels and the inputs among them too.
struct Settings {
  Recorded<std::string> runtime;
  Recorded<std::string> device;
  Recorded<int> threads;
  Recorded<std::string> cpus;
  Recorded<double> cpu_quota;
  Recorded<int> warmup_passes;
  Recorded<int> iterations;
  Recorded<double> max_time;
  Recorded<bool> trial;
  Recorded<std::uint64_t> memory_budget_bytes;
  Recorded<std::uint64_t> device_memory_budget_bytes;
  Recorded<std::string> spawn;
  Recorded<std::vector<std::string>> libraries;
  Recorded<std::map<std::string, std::string>> environment;
  Recorded<std::string> model_path;
  Recorded<std::string> model_hash;
  Recorded<std::string> config_hash;
  /// A digest of each file of the user's own that the layers read their weights from.
  Recorded<std::map<std::string, std::string>> checkpoint;
  // These and the revision say how to export the model again.
  Recorded<std::string> model_source;
  Recorded<std::string> export_dtype;
  Recorded<int> seq_len;
  Recorded<int> images;
  Recorded<std::string> image_size;
  Recorded<std::string> prompt_inputs;
  Recorded<bool> trust_remote_code;
  Recorded<std::string> revision;
  Recorded<std::string> model_commit;
  Recorded<bool> random_weights;
  Recorded<std::string> granularity;
  Recorded<std::vector<std::string>> at;
  Recorded<int> tensor_parallel;  // These two are as in a manifest.
  Recorded<int> cache_parts;
  Recorded<std::string> quantisation;
  Recorded<bool> stand_in;  // the times are not of the quantised model's own kernels
  // Only under llama.cpp:
  Recorded<std::string> cache_type_k;
  Recorded<std::string> cache_type_v;
  Recorded<std::string> flash_attention;
  Recorded<int> micro_batch;
  Recorded<std::string> rpc;  // the server whose device it is
  yaml::Node other;

  static constexpr std::array more_keys{"labels", "inputs"};
  static constexpr auto fields() {
    return std::tuple{
        field::optional("runtime", &Settings::runtime)
            .one_of("torchscript eager aoti llama.cpp")
            .must_match("runtime"),
        field::optional("device", &Settings::device)
            .spelled(read_device, to_yaml<Recorded<std::string>>),
        field::optional("threads", &Settings::threads)
            .within(1, limits::threads)
            .must_match("threads"),
        field::optional("cpus", &Settings::cpus).may_change_times(),
        field::optional("cpu_quota", &Settings::cpu_quota).one_of("none").may_change_times(),
        field::optional("warmup_passes", &Settings::warmup_passes)
            .within(0, limits::iterations)
            .one_of("auto")
            .may_change_times(),
        field::optional("iterations", &Settings::iterations)
            .within(1, limits::iterations)
            .one_of("auto"),
        field::optional("max_time", &Settings::max_time).one_of("auto"),
        field::optional("trial", &Settings::trial),
        field::optional("memory_budget_bytes", &Settings::memory_budget_bytes),
        field::optional("device_memory_budget_bytes", &Settings::device_memory_budget_bytes),
        field::optional("spawn", &Settings::spawn).one_of("fork exec"),
        field::optional("libraries", &Settings::libraries),
        field::optional("environment", &Settings::environment).may_change_times(),
        field::optional("model_path", &Settings::model_path).path(),
        field::optional("model_hash", &Settings::model_hash).must_match("model hash"),
        field::optional("config_hash", &Settings::config_hash),
        field::optional("checkpoint", &Settings::checkpoint),
        field::optional("model_source", &Settings::model_source).path(),
        field::optional("export_dtype", &Settings::export_dtype).one_of("float32 float16 bfloat16"),
        field::optional("seq_len", &Settings::seq_len).within(1, limits::tokens),
        field::optional("images", &Settings::images).within(1, limits::tokens),
        field::optional("image_size", &Settings::image_size),
        field::optional("prompt_inputs", &Settings::prompt_inputs).path(),
        field::optional("trust_remote_code", &Settings::trust_remote_code),
        field::optional("revision", &Settings::revision),
        field::optional("model_commit", &Settings::model_commit),
        field::optional("random_weights", &Settings::random_weights),
        field::optional("granularity", &Settings::granularity).one_of("block sublayer"),
        field::optional("at", &Settings::at),
        field::optional("tensor_parallel", &Settings::tensor_parallel).within(2, limits::devices),
        field::optional("cache_parts", &Settings::cache_parts).within(1, limits::devices),
        field::optional("quantisation", &Settings::quantisation),
        field::optional("stand_in", &Settings::stand_in),
        field::optional("cache_type_k", &Settings::cache_type_k)
            .one_of(cache_types)
            .must_match("--cache-type-k"),
        field::optional("cache_type_v", &Settings::cache_type_v)
            .one_of(cache_types)
            .must_match("--cache-type-v"),
        field::optional("flash_attention", &Settings::flash_attention)
            .one_of("on off both")
            .must_match("--flash-attn"),
        field::optional("micro_batch", &Settings::micro_batch)
            .within(1, limits::tokens)
            .must_match("--ubatch-size"),
        field::optional("rpc", &Settings::rpc),
    };
  }
};

/// By how much the blocks' times change when one of llama.cpp's settings is not the profile's.
struct Alternative {
  std::string phase;
  // One of these is set:
  int threads = 0;
  int micro_batch = 0;
  bool is_unpacked = false;

  double factor = 1;

  static constexpr auto fields() {
    return std::tuple{
        field::required("phase", &Alternative::phase).one_of("prefill decode"),
        field::optional("threads", &Alternative::threads).within(1, limits::threads),
        field::optional("micro_batch", &Alternative::micro_batch).within(1, limits::tokens),
        field::optional("without_repacking", &Alternative::is_unpacked),
        field::required("factor", &Alternative::factor).rounded(4).spelled(read_factor, nullptr),
    };
  }
};

/// What llama.cpp's trial has found.
struct LlamaTrial {
  std::optional<LlamaDevice> device;
  std::vector<Alternative> alternatives;

  static constexpr auto fields() {
    return std::tuple{
        field::optional("device", &LlamaTrial::device),
        field::always("alternatives", &LlamaTrial::alternatives),
    };
  }
};

/// What a collective with a result of that size takes between a host's ranks.
struct CollectiveTimes {
  std::uint64_t bytes = 0;
  double all_reduce_s = 0;
  double all_gather_s = 0;

  static constexpr auto fields() {
    return std::tuple{
        field::required("bytes", &CollectiveTimes::bytes),
        field::required("all_reduce_time", &CollectiveTimes::all_reduce_s),
        field::required("all_gather_time", &CollectiveTimes::all_gather_s),
    };
  }
};

/// What a worker takes with no model, and what else holds for all the rows.
struct RuntimeCosts {
  std::optional<std::uint64_t> resident_bytes;
  std::optional<std::uint64_t> device_bytes;
  std::vector<HandOver> hand_over;
  std::optional<double> reference_s;  // It is the time of `msg::TimeReference` during the sweep.
  std::optional<LlamaTrial> llama_cpp;
  std::vector<CollectiveTimes> collectives;
  yaml::Node other;

  static constexpr auto fields() {
    return std::tuple{
        field::optional("resident_bytes", &RuntimeCosts::resident_bytes),
        field::optional("device_bytes", &RuntimeCosts::device_bytes),
        field::optional("hand_over", &RuntimeCosts::hand_over),
        field::optional("reference_time", &RuntimeCosts::reference_s),
        field::optional("llama_cpp", &RuntimeCosts::llama_cpp),
        field::optional("collectives", &RuntimeCosts::collectives),
    };
  }
};

/// As on the command line.
std::vector<TensorSpec> read_typed_shapes(const yaml::Node& node);
yaml::Node write_typed_shapes(const std::vector<TensorSpec>& shapes);

/// What a run gave to the layer at which it started.
struct Inputs {
  std::vector<TensorSpec> tensors;
  std::vector<TensorSpec> shapes;  // as typed, if any were
  std::string file;                // empty where they are generated
  std::string sha256;              // of the file
  yaml::Node other;

  bool are_given() const { return !shapes.empty() || !file.empty(); }

  static constexpr auto fields() {
    return std::tuple{
        field::optional("file", &Inputs::file).path(),
        field::optional("sha256", &Inputs::sha256),
        field::optional("shapes", &Inputs::shapes).spelled(read_typed_shapes, write_typed_shapes),
        field::required("tensors", &Inputs::tensors),
    };
  }
};

struct Failure {
  std::string cause;
  bool too_large = false;  // for the host's memory, so a plan keeps the layer off it
  Samples samples;         // taken before it, for a later run to top up
  yaml::Node other;

  static constexpr std::array more_keys{"layer_start", "layer_end"};
  static constexpr auto fields() {
    return std::tuple{
        field::required("cause", &Failure::cause),
        field::optional("too_large", &Failure::too_large),
        field::inlined(&Failure::samples),
    };
  }
};

using Rows = std::map<LayerRange, Row>;

struct Results {
  std::string model_name;
  std::string dtype;  // these two are as in `ModelTypes`
  std::string float_dtype;
  int batch_size = 0;
  int layers = 0;
  std::optional<Generation> generation;
  std::optional<Training> training;
  System system;
  Settings settings;
  yaml::Node labels = yaml::map();  // the user's own keys
  RuntimeCosts runtime;
  std::map<int, Inputs> inputs;      // by starting layer
  std::vector<Structure> structure;  // one per layer, or none
  Rows layer_rows;
  Rows range_rows;
  std::map<LayerRange, Failure> failures;
  std::vector<TrialSamples> trial;
  Timeline timeline;                  // of the latest run that took one
  std::vector<std::string> warnings;  // of its runs, but not those that follow from the rows
  yaml::Node other;
  std::vector<std::string>
      unused_keys;  // a warning for each that the file has; they are not stored
  /// The whole results of one rank's share, for each degree of tensor parallelism, in order.
  std::vector<Results> shares;

  int degree() const { return settings.tensor_parallel.value_or(1); }
  /// These themselves for a degree of 1, and null for one that was not measured.
  const Results* at_degree(int wanted) const {
    const auto found = std::ranges::find(shares, wanted, &Results::degree);
    return wanted == 1 ? this : found != shares.end() ? &*found : nullptr;
  }
  void put_share(Results share) {
    std::erase_if(shares, [&](const Results& one) { return one.degree() == share.degree(); });
    const auto later = std::ranges::upper_bound(shares, share.degree(), {}, &Results::degree);
    shares.insert(later, std::move(share));
  }

  const std::string& activation_dtype() const { return float_dtype.empty() ? dtype : float_dtype; }
  void add_warnings(const std::vector<std::string>& more) {
    for (const std::string& warning : more) {
      if (std::ranges::count(warnings, valid_utf8(warning)) == 0)
        warnings.push_back(valid_utf8(warning));
    }
  }

  bool has_measurements() const {
    const auto has_samples = [](const auto& entry) {
      return !entry.second.samples.total_s.empty();
    };
    return !layer_rows.empty() || !range_rows.empty() || std::ranges::any_of(failures, has_samples);
  }
  std::string kind_of_device() const {
    return settings.device ? device_kind(settings.device.text()) : "cpu";
  }
  /// That of the rows' main figures, and then those of their points.
  std::vector<Workload> workloads() const {
    if (training) return {training->workload(batch_size)};
    if (!generation) return {Workload{.batch = batch_size}};
    return under_llama_cpp() ? joint_workloads_of(*generation) : workloads_of(*generation);
  }
  /// Those, and the same again where flash attention is measured both ways.
  std::vector<Workload> measured_workloads() const {
    std::vector<Workload> all = workloads();
    for (const Workload& workload : has_both_attentions() ? workloads() : std::vector<Workload>())
      all.emplace_back(workload).without_flash = true;
    return all;
  }
  bool under_llama_cpp() const { return settings.runtime.text() == llama_cpp_name; }
  /// Whether the times are of unquantised layers that stand in for the model's. They show how the
  /// layers compare, but not how fast the model is.
  bool is_of_stand_in() const { return settings.stand_in.value_or(false); }
  bool has_both_attentions() const { return settings.flash_attention.text() == "both"; }
  LlamaSettings llama_settings() const {
    const LlamaSettings usual{.flash_attention = "on"};
    return {settings.cache_type_k.value_or(usual.cache_type_k),
            settings.cache_type_v.value_or(usual.cache_type_v),
            settings.flash_attention.value_or(usual.flash_attention),
            settings.micro_batch.value_or(usual.micro_batch)};
  }
  Workload workload() const { return workloads().front(); }
  /// For headings.
  std::string workload_text() const {
    if (generation) return to_string(*generation);
    return (training ? to_string(*training) + ", " : "") + "batch " + std::to_string(batch_size);
  }
  /// For messages.
  std::string kind_text() const {
    return generation ? "generation" : training ? "training" : "a forward pass";
  }
  bool is_accelerated() const { return kind_of_device() != "cpu"; }
  bool is_refined() const {
    return std::ranges::any_of(range_rows, [](const auto& one) { return one.second.refined; });
  }
  bool has_row(const LayerRange& range) const {
    return layer_rows.contains(range) || range_rows.contains(range);
  }
  /// Whether the layer has no row because this host cannot hold it.
  bool is_too_large(int layer) const {
    const auto found = failures.find({layer, layer});
    return found != failures.end() && found->second.too_large && layer_row(layer) == nullptr;
  }
  const Row* layer_row(int layer) const {
    const auto found = layer_rows.find({layer, layer});
    return found == layer_rows.end() ? nullptr : &found->second;
  }

  /// These are keyed by layer or come last, so results_file.cpp reads and writes them.
  static constexpr std::array more_keys{"format_version", "profile_data", "ranges", "failures",
                                        "structure",      "timeline",     "trial",  "shares"};
  static constexpr auto fields() {
    return std::tuple{
        field::required("model_name", &Results::model_name),
        field::required("dtype", &Results::dtype).dtype(),
        field::optional("float_dtype", &Results::float_dtype).dtype(),
        field::required("batch_size", &Results::batch_size).within(1, limits::batch_size),
        field::required("layers", &Results::layers).within(1, limits::layers),
        field::optional("generation", &Results::generation),
        field::optional("training", &Results::training),
        field::always("system", &Results::system),
        field::always("settings", &Results::settings),
        field::optional("runtime", &Results::runtime),
        field::optional("warnings", &Results::warnings),
    };
  }
};

/// What a sweep has found since its last update.
struct RowUpdates {
  struct Measured {
    LayerRange range;
    bool as_layer = false;  // in `profile_data`, else in `ranges`
    Row row;
  };
  struct Failed {
    LayerRange range;
    std::string cause;
    bool too_large = false;
  };

  std::vector<Measured> rows;
  std::vector<Failed> failures;
  std::vector<std::string> warnings;
  std::optional<LlamaTrial> llama_trial;
  /// A host of a fleet learns what a worker in Python takes only once it has the model.
  std::optional<std::uint64_t> resident_bytes;
};

}  // namespace shardprof

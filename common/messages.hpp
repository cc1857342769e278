// What the orchestrator and its workers say to each other.
//
// The orchestrator sends a request and waits for its `Reply`, or for `Failed`; a worker never
// speaks first. Both programs come from one build, so messages carry no version. Any aggregate of
// numbers, strings, vectors, maps and optionals can be a message: add it to `Message`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "common/manifest.hpp"
#include "common/measurements.hpp"
#include "common/os.hpp"
#include "common/runtimes.hpp"
#include "common/schedule.hpp"
#include "common/shared_memory.hpp"

namespace shardprof::msg {

struct Done {};

struct Failed {
  std::string cause;
  bool wrong_usage = false;
};

/// Any number of these may come before a reply.
struct Warned {
  std::string text;
};

// To the primed process

struct Forked {
  int pid = 0;
};

/// Attached: the socket that the new worker serves.
struct Fork {
  using Reply = Forked;
};

/// Asks for `wait_for_child`, which only the parent can call.
struct Wait {
  using Reply = ChildState;
  int pid = 0;
  Until until = Until::ended;
};

// To a worker

/// The first request to every worker.
struct Setup {
  using Reply = Done;
  int threads = 0;  // 0: LibTorch's default
  std::vector<std::string> libraries;
  std::optional<LlamaSettings> llama_cpp;  // with these, the worker is llama.cpp's
};

struct AcceleratorInfo {
  std::string name;
  std::string driver;  // empty if it is not known
  std::uint64_t total_bytes = 0;
  std::uint64_t free_bytes = 0;                // while this process holds its context
  int count = 0;                               // of devices of its kind
  std::string bus_id;                          // empty if it is not known
  std::optional<std::uint64_t> process_bytes;  // that this process takes, where the driver tells
};

struct RuntimeInfo {
  std::string libtorch;
  std::string blas;
  std::string cpu_capability;  // the instruction set of LibTorch's kernels
  int threads = 0;
  std::string device;                // as LibTorch spells it
  std::uint64_t resident_bytes = 0;  // of this process, with no model
  std::optional<AcceleratorInfo> accelerator;
  std::string llama_cpp;  // its build, in place of LibTorch's
};

/// Computes a little on the device first, and so fails if it is absent or unusable.
struct DescribeRuntime {
  using Reply = RuntimeInfo;
  std::string device;
};

struct Text {
  std::string text;
};

/// Answered with one hash of the files' weights and code.
struct HashFiles {
  using Reply = Text;
  std::vector<std::string> paths;
};

struct Texts {
  std::vector<std::string> texts;
};

/// Answered with a hash for each file, which is the same for layers that do the same work. It is
/// empty for one that cannot be loaded.
struct HashComputations {
  using Reply = Texts;
  /// Ends the hash of a layer with a weight that wants a gradient.
  static constexpr char trained_mark = '+';
  std::vector<std::string> paths;
};

/// Copies a file, with the weights that it refers to.
struct EmbedWeights {
  using Reply = Done;
  std::string path;
  std::string output;
};

struct Uncompiled {
  std::string target;  // all that compiled code depends on, in words
  std::string folder;  // in which a worker looks for the packages for that
  std::vector<std::string> paths;
};

/// Those of the layers that must be compiled before this machine can run them on that device.
struct FindUncompiled {
  using Reply = Uncompiled;
  std::vector<std::string> paths;
  std::string device;
};

/// Of each kind, the type that most of the weights have; empty if there are none of that kind.
struct WeightTypes {
  std::string floating;
  std::string quantised;
};

struct FindDtype {
  using Reply = WeightTypes;
  std::string path;
};

/// Attached: the segment.
struct MadeInputs {
  BundleLayout layout;
  std::vector<TensorSpec> specs;
  std::int64_t batch_size = 0;
  std::vector<std::string> notes;
};

/// The inputs of the layer in `layer_path`: those in `file`, else generated to `specs`.
struct MakeInputs {
  using Reply = MadeInputs;
  std::string layer_path;
  std::string file;
  std::vector<TensorSpec> specs;
  std::vector<TensorSpec> declared;  // by the manifest
  std::string model_dtype;
  Workload workload;  // a file has its own batch size; in training, the inputs want gradients
};

/// The inputs of a decoder's first layer, for one user.
struct MakePrompt {
  using Reply = MadeInputs;
  std::vector<std::int64_t> ids;
};

/// In place of the outputs of a layer that cannot be run here.
struct MakeUpOutputs {
  using Reply = MadeInputs;
  std::vector<TensorSpec> specs;
  Workload workload;
};

/// Reads so many bytes on the device, which pushes all else out of its caches.
struct Evict {
  using Reply = Done;
  std::string device;
  std::uint64_t bytes = 0;
};

struct LayerFile {
  int layer = 0;
  std::string path;
  SharedWeights shared_weights;
  std::optional<LayerCache> cache;
  // Only where the file is a whole stage, which starts with that layer:
  bool is_stage = false;
  std::vector<LayerCache> later_caches;  // of its other layers
};

/// Writes TorchScript layers as one module.
struct JoinLayers {
  using Reply = Done;
  std::vector<LayerFile> files;
  std::string output;
};

struct Loaded {
  std::uint64_t memory_bytes = 0;
  std::uint64_t weights_bytes = 0;
  double seconds = 0;
  bool looks_frozen = false;  // only for a backward pass: it has matrices, but no parameters
  // Only from llama.cpp, which decides them:
  std::optional<std::uint64_t> kv_bytes_per_token;
  std::uint64_t state_bytes = 0;  // for each user, whatever the context
  std::vector<ComputeBuffer> compute_buffers;
};

/// Does the part of a `Load` of those files that needs no inputs and no device, ahead of it.
struct Preload {
  using Reply = Done;
  std::vector<LayerFile> files;
};

/// Attached: the segment of the inputs. In generation they are those of the longest prompt, from
/// which each workload takes its own, and so are the outputs that are published.
struct Load {
  using Reply = Loaded;
  std::vector<LayerFile> files;
  std::string device;
  BundleLayout inputs;
  /// In the whole model, other layers push its weights out of the caches.
  bool has_neighbours = false;
  std::vector<Workload> workloads;  // the first is the one that is inspected
  bool is_last = false;             // it ends the model, and so has the loss in training
};

/// Attached, if asked for: the segment of the outputs.
struct Passed {
  PassTime time;
  PassMemory memory;
  bool led_in = false;
  std::vector<TensorInfo> inputs;  // Only generation has these, as it takes a part of its bundle.
  std::vector<TensorInfo> outputs;
  std::optional<BundleLayout> published;
  std::string backward_failure;             // the forward pass and its outputs are good even so
  std::optional<FirstPrompt> first_prompt;  // It came before this pass.
};

struct Pass {
  using Reply = Passed;
  bool timed = false;
  bool publish = false;
  bool lead_in = false;      // see worker/measure/passes.hpp
  std::size_t workload = 0;  // among those of `Load`
};

struct Seconds {
  double seconds = 0;
};

/// Runs pass after pass, as a stage does. It goes on until every worker that has the same clocks
/// has timed its own. Attached: the `StageClocks`.
struct Loop {
  using Reply = Seconds;  // It is the mean of the timed passes.
  std::size_t workload = 0;
  std::size_t stage = 0;
  std::size_t stages = 1;
  bool lead_in = true;
};

struct HandOvers {
  std::vector<HandOver> by_size;
};

/// Through the queue that lies between two stages.
struct TimeHandOvers {
  using Reply = HandOvers;
  std::vector<std::uint64_t> bytes;
  std::uint64_t pass_bytes = 0;  // that go through the caches before each step
};

struct Released {
  MemoryPhases phases;
  std::vector<HeldBytes> held;       // between the latest passes
  std::uint64_t compiled_bytes = 0;  // that the shard has added to itself since it was loaded
};

/// The last request after `Load`. The worker then exits.
struct Release {
  using Reply = Released;
};

struct Inspected {
  std::vector<OpEvent> events;  // of one pass
  std::vector<TensorPhase> tensors;
};

/// In place of `Load`: runs passes that are watched too closely to be timed. Attached: as for
/// `Load`.
struct Inspect {
  using Reply = Inspected;
  Load load;
  bool operators = false;
  bool tensors = false;
};

struct SplitDone {
  Manifest manifest;
};

/// What is left empty is taken from the exporter's notes in the model, if it has any.
struct Split {
  using Reply = SplitDone;
  std::string model;
  std::string folder;
  std::vector<TensorSpec> inputs;
  std::vector<std::string> at;
  std::string granularity;  // "block" or "sublayer"
  std::string inputs_file;  // in place of `inputs`
  bool trains = false;
};

struct ModuleInfo {
  std::string name;  // dotted path; empty for the model itself
  std::string type;
  std::uint64_t weights_bytes = 0;  // with its submodules'
  std::uint64_t calls = 0;
  std::string obstacle;  // why no cut can be made before it; empty if one can
};

struct ModuleTree {
  std::vector<ModuleInfo> modules;  // each before its submodules
};

struct ListModules {
  using Reply = ModuleTree;
  std::string model;
};

// To a stage of a pipeline

/// Answered with the device's UUID; empty if it has none. Attached: the segment of the model's
/// inputs.
struct LoadStage {
  using Reply = Text;
  std::vector<LayerFile> files;
  std::string device;
  BundleLayout inputs;
  std::vector<std::vector<LayerFile>>
      later_stages;  // An interleaved schedule gives a host these too.
};

/// A queue leads from one stage to another.
struct Queue {
  std::size_t from = 0;
  std::size_t to = 0;

  auto operator<=>(const Queue&) const = default;
};

/// One end of a queue. Attached: its socket.
struct Connect {
  using Reply = Done;
  bool sends = false;
  Queue queue;
};

/// Token ids, a list for each user.
using Tokens = std::vector<std::vector<std::int64_t>>;

/// A schedule in which the stages form a ring. All prompts go through, one by one. Then the users
/// go round in groups, each a batch, until all have their tokens.
struct Generate {
  Tokens prompts;  // of one length
  int tokens = 0;
  int context = 0;          // to keep room for
  std::vector<int> groups;  // how many users each has, the largest first
  std::size_t stages = 0;
  bool is_last = false;  // the stage that gets this picks the tokens
};

struct Generated {
  std::vector<double> prefill_s;  // of this stage's passes
  // From the first stage, for each time that the conversations were timed:
  std::vector<double> ttft_s;
  std::vector<double> tpot_s;
  Tokens tokens;  // from the last stage
};

/// A weight that is trained in several stages.
struct TiedWeight {
  std::string name;
  Holders hosts;
};

/// A schedule in which microbatches go forward, their gradients come back, and the stages then
/// change their weights.
struct Train {
  StepShape shape;
  Optimizer optimizer = Optimizer::adamw;
  std::vector<int> recomputing;  // those stages
  std::vector<TiedWeight> tied;
};

/// Sums that take in every element of a weight's gradient. Those of two gradients add up.
struct GradientDigest {
  std::string name;
  std::vector<double> sums;
  double norm = 0;
};

/// Of the first step, which starts from the weights in the files.
struct FirstStep {
  std::optional<double> loss;  // from the last stage
  std::vector<GradientDigest> gradients;
};

struct Trained {
  std::vector<double> step_s;
  std::vector<double> forward_s;  // of each pass, whose whole time is in `pass_s`
  std::vector<double> optimizer_s;
  FirstStep first;
};

/// What one stage has measured.
struct Streamed {
  std::vector<double> pass_s;
  double period_s = 0;  // the mean time from one microbatch to the next, waiting included
  std::uint64_t peak_rss_bytes = 0;
  /// What an accelerator's allocator has reserved, beyond that of a worker with no model.
  std::optional<std::uint64_t> reserved_bytes;
  std::optional<DriverCount> driver;
  std::uint64_t cache_bytes = 0;
  Generated generated;
  /// A runtime whose stages share a process reports its own sizes, under their keys in `Figures`.
  std::map<std::string, std::uint64_t> sizes;
  Trained trained;
};

/// It has one for each of a worker's stages, or none if a neighbour has gone.
struct StreamedStages {
  std::vector<Streamed> stages;
};

/// Runs so many microbatches of each kind, in this order. Attached: the `StageClocks`.
struct Stream {
  using Reply = StreamedStages;
  std::uint64_t stage = 0;  // This is the worker's first, and so also the number of its host.
  int warmups = 0;
  int timed = 0;
  int checked = 0;  // the last stage keeps their outputs
  /// With this, each of those is a run of all the conversations, and the last timed one is checked.
  std::optional<Generate> generate;
  /// With this, each is a step, and the first warm-up is checked.
  std::optional<Train> train;

  /// How many tokens each user gets in that run, counted from 0. A warm-up needs only a few.
  int tokens_in(int run) const {
    return std::min(generate->tokens, run < warmups ? 4 : limits::tokens);
  }
};

/// Times work that is always the same, whatever the model, and so shows only the CPU's speed.
struct TimeReference {
  using Reply = Seconds;
};

/// From one stage to the next, which answers with `Done` once it has no more use for the slot.
/// Attached, if the slot is new or has grown: its memory.
struct Queued {
  BundleLayout layout;
};

struct ChainLink {
  LayerFile file;
  std::string device;
  int threads = 0;
};

/// Attached, unless the chain has ended: the segment of the values.
struct Chained {
  std::optional<BundleLayout> values;
  std::string difference;  // of the pipeline's outputs from the chain's; empty if there is none
};

/// To a stage that has streamed: runs layers one after another on what was checked. A chain that
/// ends with the model's last layer must go to the last stage. Attached: the segment of `values`.
struct CheckOutputs {
  using Reply = Chained;
  std::vector<ChainLink> chain;
  bool is_end = true;
  std::optional<BundleLayout> values;  // from the part before, unless this starts at layer 1
  Tokens tokens;                       // that the pipeline has generated
};

/// To a new worker: the first step of a pipeline, without the pipeline. It holds one of the parts
/// at a time. Attached: the segment of the model's inputs.
struct TrainUnsplit {
  using Reply = FirstStep;
  std::vector<std::vector<LayerFile>> parts;
  std::string device;
  BundleLayout inputs;
  int microbatches = 0;
};

// To llama.cpp's worker, which runs a model's layers together

/// Answered with a manifest that has a `gguf`.
struct DescribeModel {
  using Reply = SplitDone;
  std::string path;
};

/// Writes a GGUF file with the model's header, but with no tokenizer and with holes for its
/// weights. It is answered with that file's manifest.
struct CopyHeader {
  using Reply = SplitDone;
  std::string path;
  std::string output;
};

struct ListedDevice {
  std::string name;
  std::string backend;
  std::string description;
  bool is_integrated = false;  // Its memory is a part of the CPU's.
};

struct ListedDevices {
  std::vector<ListedDevice> devices;  // The CPU, and the libraries that help it, are left out.
};

struct ListDevices {
  using Reply = ListedDevices;
};

struct Ids {
  std::vector<std::int64_t> ids;
};

struct EncodeText {
  using Reply = Ids;
  std::string path;
  std::string text;
};

struct DecodeIds {
  using Reply = Text;
  std::string path;
  std::vector<std::int64_t> ids;
};

struct LoadedTogether {
  std::vector<Loaded> layers;  // one for each of the model's
  bool is_repacked = false;    // llama.cpp has rearranged some weights for the CPU's kernels.
  std::optional<LlamaDevice> device;
};

struct LoadTogether {
  using Reply = LoadedTogether;
  std::string path;
  std::string device;
  std::vector<Workload> workloads;
  /// If there are any, a copy of the model with only these blocks is written in `scratch` and
  /// loaded. They are layer numbers, in the order that they are to have.
  std::vector<int> blocks;
  std::string scratch;
  bool whole_fits = false;  // The whole model may then stand in for a copy that would differ.
  bool is_trial = false;    // The device is then measured, and the compute buffers are not.
  // The trial compares these with the profile's:
  bool repacks = true;
  int largest_micro_batch = 0;
};

/// Each list has an entry for each of the model's layers.
struct PassedTogether {
  std::vector<double> seconds;
  std::vector<double> experts_s;  // This is a part of those.
};

struct PassTogether {
  using Reply = PassedTogether;
  std::size_t workload = 0;
  bool timed = false;
  // Unless they are 0, these take the place of those in the `Setup`:
  int threads = 0;
  int micro_batch = 0;
};

/// One of llama.cpp's tensors of weights or of cache.
struct PlacedTensor {
  std::string name;
  std::string device;
  std::uint64_t bytes = 0;
  bool is_cache = false;
};

struct WatchedPlan {
  std::vector<PlacedTensor> tensors;
  std::vector<std::string> layer_devices;              // They start with the first block's.
  std::map<std::string, std::uint64_t> compute_bytes;  // The keys name the devices.
  std::vector<PassedTogether> prompts;
  std::vector<PassedTogether> tokens;
};

/// Loads the model with those of llama.cpp's own flags, and runs the conversations once. A layer
/// that is not among the `stops` has its time added to that of the next one that is.
struct WatchPlan {
  using Reply = WatchedPlan;
  std::string path;
  std::vector<std::string> flags;
  Generate generate;
  std::vector<int> stops;         // These are layer numbers, as are the next.
  std::vector<int> expert_stops;  // These layers have their experts timed apart.
};

/// Is answered with how the `answers` differ from those of the CPU alone, which may be nothing.
struct CheckTokens {
  using Reply = Text;
  std::string path;
  Tokens prompts;
  Tokens answers;
};

using Message = std::variant<
    Done, Failed, Fork, Forked, Wait, ChildState, Setup, DescribeRuntime, RuntimeInfo, Text,
    HashFiles, FindDtype, MakeInputs, MadeInputs, Load, Loaded, Pass, Passed, Split, SplitDone,
    ListModules, ModuleTree, LoadStage, Connect, Stream, StreamedStages, Queued, CheckOutputs,
    Release, Released, Inspect, Inspected, WeightTypes, Warned, MakePrompt, Texts, HashComputations,
    EmbedWeights, MakeUpOutputs, Evict, Chained, Preload, DescribeModel, Ids, EncodeText, DecodeIds,
    LoadedTogether, LoadTogether, PassedTogether, PassTogether, WatchedPlan, WatchPlan, CheckTokens,
    Loop, HandOvers, TimeHandOvers, TimeReference, Seconds, Uncompiled, FindUncompiled, JoinLayers,
    FirstStep, TrainUnsplit, CopyHeader, ListDevices, ListedDevices>;

Bytes encode(const Message& message);
/// Throws `Error` on anything that `encode` did not write.
Message decode(std::span<const std::byte> bytes);

}  // namespace shardprof::msg

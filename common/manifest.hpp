// What is known of a model's layers without running them. docs/formats.md describes the file.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/limits.hpp"
#include "common/runtimes.hpp"
#include "common/tensors.hpp"

namespace shardprof {

/// Of the names that `split` gives to tensors for which the model has none.
constexpr const char* made_up_prefix = "constant_";

/// Beside files that refer to weights in a checkpoint: a link to its folder.
constexpr const char* checkpoint_link_name = "shardprof_checkpoint";
/// The exporter gives a file with references a record of this name.
constexpr const char* references_record = "shardprof_references";

/// Weights that several layers hold: the name that each layer's file has for one, and its bytes.
using SharedWeights = std::map<std::string, std::uint64_t>;

/// Where a layer lies among the model's modules, for programs that cut the model by those.
struct Structure {
  std::string module;      // that starts the layer and runs only once; empty if there is none
  int blocks = 0;          // that start in the layer
  bool mid_block = false;  // it starts inside one
  /// The outermost modules and weights that lie between its start and the next one outside a block.
  /// Over all the layers they cover every weight once, used or not.
  std::vector<std::string> holds;
  // Of what enters it, unless it is the first:
  bool takes_several = false;      // it is more than one value, numbers included
  bool takes_model_input = false;  // a tensor is an input of the model that no layer has changed
  bool takes_strided = false;      // a tensor is not contiguous
  /// The earlier layer whose keys and values its block reads, in place of keeping its own.
  std::optional<int> cache_of;

  bool operator==(const Structure&) const = default;
  static constexpr auto fields() {
    return std::tuple{
        field::optional("module", &Structure::module),
        field::required("blocks", &Structure::blocks).within(0, limits::layers),
        field::optional("mid_block", &Structure::mid_block),
        field::optional("takes_several", &Structure::takes_several),
        field::optional("takes_model_input", &Structure::takes_model_input),
        field::optional("takes_strided", &Structure::takes_strided),
        field::optional("cache_of", &Structure::cache_of).within(1, limits::layers),
        field::optional("holds", &Structure::holds),
    };
  }
};

/// How many of a conversation's tokens a cache with that window holds. A window of 0 has no end.
inline std::int64_t tokens_kept(std::int64_t context, std::int64_t window) {
  return window > 0 ? std::min(context, window) : context;
}

/// What a layer of a decoder keeps of the tokens before. It may be nothing.
struct LayerCache {
  std::vector<TensorSpec> tensors;  // each with a `batch` first, and a `context`
  std::int64_t window = 0;
  std::uint64_t state_bytes = 0;  // One user has these too, whatever the context.
  std::int64_t state_window = 0;  // Those may hold a full window of so many tokens.

  /// For one user.
  std::uint64_t bytes_per_token() const {
    std::uint64_t bytes = 0;
    for (const TensorSpec& spec : tensors) bytes += bytes_at(spec, Workload::decode(1, 1));
    return bytes;
  }
  std::uint64_t bytes(const Workload& workload) const {
    return workload.batch *
           (bytes_per_token() * tokens_kept(workload.context, window) + state_bytes);
  }

  static constexpr auto fields() {
    return std::tuple{
        field::required("tensors", &LayerCache::tensors),
        field::optional("window", &LayerCache::window).within(1, limits::tokens),
        field::optional("state_bytes", &LayerCache::state_bytes),
        field::optional("state_window", &LayerCache::state_window).within(1, limits::tokens),
    };
  }
};

/// What the ranks of tensor parallelism do together in a layer's forward pass.
struct Collective {
  std::string kind;
  std::uint64_t bytes = 0;  // It is the size of the result, for one token or else one sample.
  int count = 1;
  bool is_of_last_token = false;  // A prompt has it for only one of its tokens.

  std::uint64_t bytes_at(const Workload& workload) const {
    return bytes * workload.batch *
           (workload.generates() && !is_of_last_token ? workload.tokens : 1);
  }

  static constexpr auto fields() {
    return std::tuple{
        field::required("kind", &Collective::kind).one_of("all_reduce all_gather"),
        field::required("bytes", &Collective::bytes),
        field::required("count", &Collective::count).within(1, limits::layers),
        field::optional("last_token", &Collective::is_of_last_token),
    };
  }
};

/// A model that has been exported to generate text.
struct Decoder {
  std::int64_t positions = 0;  // the longest context that it is made for; 0 if it names none
  std::vector<std::int64_t> special_ids;   // which made-up prompts leave out
  std::vector<std::int64_t> prompt_start;  // Every prompt has these first, such as its pictures'.

  static constexpr auto fields() {
    return std::tuple{
        field::optional("positions", &Decoder::positions)
            .within(1, std::numeric_limits<int>::max()),
        field::always("special_ids", &Decoder::special_ids),
        field::optional("prompt_start", &Decoder::prompt_start),
    };
  }
};

/// A layer's weights as the user's model has them, where that is not as the layer's file does: some
/// are quantised, or belong to modules that the pass never runs.
struct ModelWeights {
  std::uint64_t bytes = 0;
  std::uint64_t unused_bytes = 0;  // the part that the pass never reads
  SharedWeights shared;

  static constexpr auto fields() {
    return std::tuple{
        field::required("bytes", &ModelWeights::bytes),
        field::optional("unused_bytes", &ModelWeights::unused_bytes),
        field::optional("shared", &ModelWeights::shared),
    };
  }
};

/// The routed experts of a block, which llama.cpp can place apart from the rest of it.
struct Experts {
  std::int64_t count = 1;
  std::int64_t used = 1;  // One token goes to so many.
  /// This has the bytes of each tensor that holds them, under such a name as "ffn_up_exps".
  std::map<std::string, std::uint64_t> tensors;

  std::uint64_t bytes() const {
    std::uint64_t sum = 0;
    for (const auto& [name, own] : tensors) sum += own;
    return sum;
  }
  bool operator==(const Experts&) const = default;
  static constexpr auto fields() {
    return std::tuple{
        field::required("count", &Experts::count).within(1, std::numeric_limits<int>::max()),
        field::required("used", &Experts::used).within(1, std::numeric_limits<int>::max()),
        field::required("tensors", &Experts::tensors),
    };
  }
};

struct LayerInfo {
  std::string file;  // within the folder
  std::string name;
  std::string heaviest_module;       // the one that uses the most weights; empty if none uses any
  std::string kind;                  // "embedding", "block", "head" or "other"
  std::vector<std::string> modules;  // the outermost ones that run wholly within it
  std::vector<TensorSpec> inputs;    // tensors only; empty where the shapes are not known
  std::vector<TensorSpec> outputs;
  std::uint64_t weights_bytes = 0;
  SharedWeights shared_weights;
  std::optional<ModelWeights> model_weights;
  std::uint64_t referenced_bytes = 0;         // of the weights that its file does not hold
  std::vector<std::string> checkpoint_files;  // that hold those which are not seeded
  std::optional<Structure> structure;
  std::optional<LayerCache> cache;  // in every layer of a decoder, and in no others
  // Only of a GGUF file, whose manifest is not stored:
  std::string work;   // the same for layers that do the same
  std::string shape;  // the same for blocks that can take each other's place
  std::optional<Experts> experts;

  static constexpr std::array more_keys{"layer"};
  std::vector<Collective> collectives;

  static constexpr auto fields() {
    return std::tuple{
        field::required("file", &LayerInfo::file).path(),
        field::always("name", &LayerInfo::name),
        field::optional("heaviest_module", &LayerInfo::heaviest_module),
        field::always("kind", &LayerInfo::kind).one_of("embedding block head other"),
        field::always("modules", &LayerInfo::modules),
        field::always("inputs", &LayerInfo::inputs),
        field::always("outputs", &LayerInfo::outputs),
        field::always("weights_bytes", &LayerInfo::weights_bytes),
        field::always("shared_weights", &LayerInfo::shared_weights),
        field::optional("model_weights", &LayerInfo::model_weights),
        field::optional("referenced_bytes", &LayerInfo::referenced_bytes),
        field::optional("checkpoint_files", &LayerInfo::checkpoint_files),
        field::optional("structure", &LayerInfo::structure),
        field::optional("cache", &LayerInfo::cache),
        field::optional("collectives", &LayerInfo::collectives),
    };
  }
};

/// The types of a model. Each is empty where it is not known.
struct ModelTypes {
  std::string dtype;        // of its weights: a quantised type if it has such, else floating-point
  std::string float_dtype;  // only where that is quantised

  const std::string& floating() const { return float_dtype.empty() ? dtype : float_dtype; }
  bool is_quantised() const { return !float_dtype.empty(); }

  /// Either may be empty.
  static ModelTypes of(const std::string& floating, const std::string& quantised) {
    if (quantised.empty()) return {floating};
    return {quantised, floating.empty() ? "torch.float32" : floating};
  }

  static constexpr auto fields() {
    return std::tuple{
        field::always("dtype", &ModelTypes::dtype).dtype(),
        field::optional("float_dtype", &ModelTypes::float_dtype).dtype(),
    };
  }
};

/// A model that llama.cpp runs. Its layers lie together in its files, and are run together.
struct Gguf {
  std::vector<std::string> files;  // several, if it is split
  std::string quantisation;
  std::string hash;
  std::string architecture;
  std::uint64_t parameters = 0;
  bool is_header_only = false;  // It has no weights, so seeded ones are measured in their place.
};

struct Manifest {
  std::string model_name;
  std::string model_commit;  // on the Hugging Face hub
  std::string repository;    // there, for the checkpoint's files that have yet to be fetched
  /// Of the model's config.json, or of a GGUF file's metadata.
  std::string config_hash;
  ModelTypes types;
  /// Of a checkpoint whose kernels are not run. The layers then stand in for the model's.
  std::string quantisation;
  std::string kernels;  // It is the method of a quantised checkpoint whose kernels are run.
  /// For each block that reads the keys and values of another, that block. Both are module names.
  std::map<std::string, std::string> shared_caches;
  std::int64_t fixed_batch_size = 0;  // the only one that the model takes; 0 if it takes any
  std::vector<std::string> warnings;  // what would make its figures mislead
  std::vector<LayerInfo> layers;
  std::optional<Decoder> decoder;
  std::optional<Gguf> gguf;
  bool trains = false;      // the layers were cut in training mode
  std::string why_eager;    // It is empty if the user has asked for that runtime.
  int tensor_parallel = 0;  // Unless it is 0, the layers are the share of one of so many ranks.
  int cache_parts = 0;      // A server then divides the keys and values into so many.

  std::string runtime() const { return runtime_of_file(layers.empty() ? "" : layers[0].file); }
  bool is_compiled() const { return runtime() == aoti_name; }
  bool is_eager() const { return runtime() == eager_name; }
  bool has_references() const {
    return std::ranges::any_of(layers,
                               [](const auto& layer) { return layer.referenced_bytes > 0; });
  }

  static constexpr std::array more_keys{"format_version"};
  static constexpr auto fields() {
    return std::tuple{
        field::always("model_name", &Manifest::model_name),
        field::optional("model_commit", &Manifest::model_commit),
        field::optional("repository", &Manifest::repository),
        field::optional("config_hash", &Manifest::config_hash),
        field::inlined(&Manifest::types),
        field::optional("quantisation", &Manifest::quantisation),
        field::optional("kernels", &Manifest::kernels),
        field::optional("tensor_parallel", &Manifest::tensor_parallel).within(2, limits::devices),
        field::optional("cache_parts", &Manifest::cache_parts).within(1, limits::devices),
        field::optional("shared_caches", &Manifest::shared_caches),
        field::optional("fixed_batch_size", &Manifest::fixed_batch_size)
            .within(1, limits::batch_size),
        field::optional("generation", &Manifest::decoder),
        field::optional("training", &Manifest::trains),
        field::optional("why_eager", &Manifest::why_eager),
        field::always("warnings", &Manifest::warnings),
        field::required("layers", &Manifest::layers),
    };
  }
};

}  // namespace shardprof

// The runtimes, as far as the orchestrator knows them. worker/runtimes has the rest.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardprof {

constexpr const char* torchscript_name = "torchscript";
constexpr const char* eager_name = "eager";
constexpr const char* aoti_name = "aoti";
constexpr const char* llama_cpp_name = "llama.cpp";

// Of the layer files of those that have such.
constexpr const char* torchscript_extension = ".pt";
constexpr const char* aoti_extension = ".pt2";
constexpr const char* eager_extension = ".pte";

/// It asks for TorchScript where a trace does what the model does, and else for eager PyTorch.
constexpr const char* auto_runtime_name = "auto";

/// Returns the runtime whose layers have such names.
inline std::string runtime_of_file(const std::string& name) {
  if (name.ends_with(eager_extension)) return eager_name;
  return name.ends_with(aoti_extension) ? aoti_name : torchscript_name;
}

/// What changes llama.cpp's figures, beside the threads and the device. The defaults are its own.
struct LlamaSettings {
  std::string cache_type_k = "f16";
  std::string cache_type_v = "f16";
  std::string flash_attention = "both";  // or "on" or "off"
  int micro_batch = 512;
  std::vector<std::string> rpc_servers;  // "host:port"; their devices are RPC0, RPC1 and so on
};

constexpr const char* cache_types = "f32 f16 bf16 q8_0 q4_0 q4_1 iq4_nl q5_0 q5_1";

/// llama.cpp sets a cache aside, and reads it, in steps of so many tokens.
constexpr std::int64_t llama_cache_step = 256;
/// Its flash attention on a CPU takes a prompt in whole tiles, if the cache is of plain floats.
constexpr std::int64_t llama_attention_tile = 64;
/// It takes a longer prompt in batches of so many tokens, unless a micro-batch is larger.
constexpr int llama_batch_tokens = 2048;
/// It serves no more conversations than this at once.
constexpr int llama_most_users = 256;
/// A plan takes no smaller micro-batch than this, which would slow every long prompt.
constexpr int llama_least_micro_batch = 128;
/// From so many tokens at once, a GPU computes with the weights that the CPU holds too.
constexpr int llama_lent_tokens = 32;

inline std::int64_t in_whole_steps(std::int64_t tokens) {
  return (tokens + llama_cache_step - 1) / llama_cache_step * llama_cache_step;
}

/// Like llama.cpp's own `--fit`, a plan with no stated context keeps room for so many tokens before
/// it puts more layers on the quicker devices.
constexpr int llama_useful_context = 4096;

/// Returns llama.cpp's flags for the micro-batch and the cache. It leaves out those with their
/// usual values, unless it `states_all`, as it must where a config.ini could have changed them.
inline std::vector<std::string> llama_flags_for(const LlamaSettings& settings,
                                                bool states_all = false) {
  const LlamaSettings usual;
  std::vector<std::string> flags;
  const auto add = [&](bool is_needed, const char* flag, const std::string& value) {
    if (is_needed || states_all) flags.insert(flags.end(), {flag, value});
  };
  add(settings.micro_batch > llama_batch_tokens, "-b",
      std::to_string(std::max(settings.micro_batch, llama_batch_tokens)));
  add(settings.micro_batch != usual.micro_batch, "-ub", std::to_string(settings.micro_batch));
  add(settings.cache_type_k != usual.cache_type_k, "-ctk", settings.cache_type_k);
  add(settings.cache_type_v != usual.cache_type_v, "-ctv", settings.cache_type_v);
  return flags;
}

}  // namespace shardprof

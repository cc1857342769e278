// Where the programs that take a plan are able to cut.
#pragma once

#include "orchestrator/plan/scenario.hpp"

namespace shardprof {

/// Whether the format is a server's, which takes each stage's number of blocks.
inline bool counts_blocks(const std::string& format) {
  return format == "vllm" || format == "sglang";
}
inline std::string server_name(const std::string& format) {
  return format == "vllm" ? "vLLM" : "SGLang";
}

inline bool is_for_training(const std::string& format) {
  return format == "megatron" || format == "torchtitan" || format == "deepspeed";
}
/// Whether the consumer builds a model of its own from an embedding, blocks and a head.
inline bool lays_out_blocks(const std::string& format) {
  return format == "megatron" || format == "torchtitan";
}

/// That start in those layers.
int blocks_in(const Scenario& scenario, const LayerRange& layers);

/// Whether a cut after that layer leaves a block without the cache that it reads.
bool parts_shared_cache(const Scenario& scenario, int end);

/// Returns the layers after which a stage may end without parting a block from the cache it reads.
std::vector<int> ends_that_keep_caches(const Scenario& scenario);

bool restricts_cuts(const std::string& format);

/// Allows only the cuts that the consumer of that format can make. For a device map, layers that
/// use a tied weight count as part of the first one that does. Where the results do not record
/// the model's structure, it fills that in as far as the layers' names tell, or throws.
void restrict_cuts(Scenario& scenario, const std::string& format,
                   std::vector<std::string>& warnings);

}  // namespace shardprof

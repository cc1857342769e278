// Copies of GGUF files' headers, which is all that a profile and a dry run need.
//
// The copies of all a model's quantisations lie in one entry of the cache, which is named by the
// hash of the model's keys.
#pragma once

#include "orchestrator/model/gguf_names.hpp"
#include "orchestrator/process/worker.hpp"

namespace shardprof {

struct HeaderCopy {
  CachedFolder model;
  fs::path path;  // Its stem is a hash of the tensors' shapes and types.
  std::string quantisation;
  std::uint64_t weights_bytes = 0;
  std::uint64_t parameters = 0;
  std::int64_t positions = 0;

  double bits_per_weight() const {
    return 8 * static_cast<double>(weights_bytes) / static_cast<double>(parameters);
  }
};

/// Makes it unless the cache has it. It fetches the header only if the file is not at hand.
HeaderCopy header_of(const NamedGguf& file, Console& console);

}  // namespace shardprof

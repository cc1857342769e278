// Values for the tensors of a model whose weights are not at hand.
//
// Zeros would not do, since they send every token to the same experts. These have the scale of a
// model before its training, so that no value overflows, and ggml itself quantises them.
#pragma once

#include <map>
#include <random>
#include <span>

#include "worker/runtimes/llama_cpp/gguf_header.hpp"

namespace shardprof::llama {

class SeededWeights {
 public:
  /// A table that names experts gets numbers below `experts`.
  // NOLINTNEXTLINE(bugprone-random-generator-seed): runs must be alike
  explicit SeededWeights(std::int64_t experts) : experts_(experts) {}

  /// Returns bytes that fill the tensor if they are repeated. They last until the next call.
  std::span<const char> pattern_for(const GgufTensor& tensor);

 private:
  std::vector<char> pool_for(std::uint32_t type, float mean, float deviation);

  std::int64_t experts_;
  std::map<std::tuple<std::uint32_t, float, float>, std::vector<char>> pools_;
  std::minstd_rand random_;  // NOLINT(bugprone-random-generator-seed): runs must be alike
};

}  // namespace shardprof::llama

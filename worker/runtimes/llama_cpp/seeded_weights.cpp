#include "worker/runtimes/llama_cpp/seeded_weights.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "worker/runtimes/llama_cpp/api.hpp"

namespace shardprof::llama {
namespace {

/// Every quantised type divides so many values.
constexpr std::int64_t run_values = 256;
/// This is a prime, so that a tensor's rows and its experts all differ.
constexpr std::int64_t pool_runs = 1021;

/// Returns the mean and the standard deviation of its values.
std::pair<float, float> distribution_of(const GgufTensor& tensor) {
  const std::string& name = tensor.name;
  if (name.ends_with(".bias")) return {0, 0};
  if (name.find("ssm_a") != std::string::npos && name.find("ssm_alpha") == std::string::npos)
    return {-1, 0};  // A recurrent state decays by its exponential.
  if (tensor.sizes.size() == 1 || name.find("norm") != std::string::npos) return {1, 0};
  // With a smaller embedding, attention would make all tokens alike, and so their experts.
  if (name.starts_with("token_embd")) return {0, 1};
  return {0, 1 / std::sqrt(static_cast<float>(tensor.sizes[0]))};
}

}  // namespace

std::vector<char> SeededWeights::pool_for(std::uint32_t type, float mean, float deviation) {
  const auto own = static_cast<int>(type);
  constexpr std::int64_t count = pool_runs * run_values;
  std::vector<char> pool(pool_runs * api::ggml_row_size(own, run_values));
  if (const std::string_view name = api::ggml_type_name(own);
      name.starts_with('i') && !name.starts_with("iq")) {
    const std::size_t each = pool.size() / count;
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t expert = i % experts_;
      std::memcpy(&pool[i * each], &expert, each);
    }
    return pool;
  }
  std::normal_distribution<float> draw;
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return mean + deviation * draw(random_); });
  const std::vector<float> importance(run_values, 1);
  api::ggml_quantize_chunk(own, values.data(), pool.data(), 0, pool_runs, run_values,
                           api::ggml_quantize_requires_imatrix(own) ? importance.data() : nullptr);
  return pool;
}

std::span<const char> SeededWeights::pattern_for(const GgufTensor& tensor) {
  const auto [mean, deviation] = distribution_of(tensor);
  std::vector<char>& pool = pools_[{tensor.type, mean, deviation}];
  if (pool.empty()) pool = pool_for(tensor.type, mean, deviation);
  const auto first_run = static_cast<std::int64_t>(random_() % pool_runs);
  std::ranges::rotate(pool, pool.begin() + first_run * (std::ssize(pool) / pool_runs));
  return pool;
}

}  // namespace shardprof::llama

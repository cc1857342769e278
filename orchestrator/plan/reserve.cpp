#include "orchestrator/plan/reserve.hpp"

#include "orchestrator/base/units.hpp"

namespace shardprof {
namespace {

constexpr double mebibyte = 1 << 20;
constexpr double gibibyte = 1 << 30;

/// A small board could not spare a gibibyte.
double usual_reserve(double memory_bytes, const Results& profile) {
  const bool is_llama_device = profile.under_llama_cpp() && profile.is_accelerated();
  return is_llama_device ? llama_reserve_bytes : std::min(gibibyte, memory_bytes / 4);
}

/// What a server keeps from the weights and the cache on a GPU, under its default settings.
double servers_reserve(double memory_bytes, const std::string& consumer) {
  constexpr double gpu_memory_utilization = 0.92;
  if (consumer == "vllm") return (1 - gpu_memory_utilization) * memory_bytes;
  if (consumer != "sglang") return 0;
  // Its mem_fraction_static leaves a fixed part, the activations of a chunk of 2,048 tokens, and a
  // rank's buffers. On a large GPU it leaves at least 10 GiB.
  return memory_bytes > 60 * gibibyte ? 10 * gibibyte : (512 + 1.5 * 2048 + 128) * mebibyte;
}

}  // namespace

double Reserve::bytes_of(double memory_bytes, bool is_detected, const Results& profile) const {
  if (memory_bytes == unlimited) return 0;
  const double own = is_detected ? asked_bytes.value_or(usual_reserve(memory_bytes, profile)) : 0;
  const double servers = profile.is_accelerated() ? servers_reserve(memory_bytes, consumer) : 0;
  return std::min(std::max(own, std::ceil(servers)), memory_bytes);
}

void Reserve::keep_in(Capacity& capacity, bool is_detected, const Results& profile) const {
  capacity.reserve_bytes = bytes_of(capacity.memory_bytes, is_detected, profile);
  capacity.memory_bytes -= capacity.reserve_bytes;
}

double further_reserve(const std::string& consumer, const Results& profile,
                       const Capacity& capacity, int ranks, int sequences) {
  if (consumer != "sglang" || !profile.is_accelerated()) return 0;
  // It has buffers for every other rank, and a graph for each batch.
  const double bytes =
      servers_reserve(0, consumer) + (128.0 * (ranks - 1) + 2.0 * sequences) * mebibyte;
  return std::max(bytes - capacity.reserve_bytes, 0.0);
}

std::string describe_reserves(const Problem& problem) {
  double most_bytes = 0;
  for (const HostType& type : problem.types)
    most_bytes = std::max(most_bytes, type.capacity.reserve_bytes);
  if (most_bytes == 0) return "";
  return ". Up to " + format_bytes(most_bytes) + " of a device is left free; see --reserve";
}

}  // namespace shardprof

#include "orchestrator/plan/cluster.hpp"

#include "tests/fuzz/fuzz.hpp"

void shardprof::check(const std::string& input) {
  for (const ClusterType& type : parse_cluster(input, "folder")) {
    const auto& [memory_bytes, bytes_per_s, latency_s, runtime_bytes, detected_bytes] =
        type.resources;
    require(memory_bytes.value_or(1) >= 1 && bytes_per_s.value_or(1) > 0 &&
            latency_s.value_or(0) >= 0 && runtime_bytes.value_or(0) >= 0);
  }
}

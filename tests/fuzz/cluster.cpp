#include "orchestrator/plan/cluster.hpp"

#include "tests/fuzz/fuzz.hpp"

void shardprof::check(const std::string& input) {
  for (const ClusterType& type : parse_cluster(input, "folder")) {
    const Resources& own = type.resources;
    require(own.memory_bytes.value_or(0) >= 0 && own.bytes_per_s.value_or(1) > 0 &&
            own.latency_s.value_or(0) >= 0 && own.runtime_bytes.value_or(0) >= 0 &&
            own.devices.value_or(1) >= 1);
  }
}

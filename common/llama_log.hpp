// What llama.cpp tells only in its log. Both the worker and the planner read that.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace shardprof {

/// What the log says of a block, or of the head that follows the last.
struct LoggedLayer {
  std::string device;
  bool has_window = false;
};

std::vector<LoggedLayer> logged_layers(const std::string& log);

/// The keys name the types of buffer, such as "CUDA0", "CUDA_Host" or "RPC0[attic:50052]".
/// Backends that share a buffer, as the CPU and a BLAS do, each log it, and it counts once.
std::map<std::string, std::uint64_t> logged_compute_buffers(const std::string& log);

}  // namespace shardprof

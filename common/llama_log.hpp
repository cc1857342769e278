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

/// Backends that share a compute buffer, as the CPU and a BLAS do, each log it.
struct LoggedBuffer {
  std::uint64_t bytes = 0;
  int times = 0;
};

/// The keys name the types of buffer, such as "CUDA0", "CUDA_Host" or "RPC0[attic:50052]".
std::map<std::string, LoggedBuffer> logged_compute_buffers(const std::string& log);

}  // namespace shardprof

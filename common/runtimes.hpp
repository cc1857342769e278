// The runtimes, as far as the orchestrator knows them. worker/runtimes has the rest.
#pragma once

#include <array>
#include <string_view>

namespace shardprof {

struct RuntimeFiles {
  std::string_view name;
  std::string_view layer_extension;
};

constexpr std::array runtime_files{RuntimeFiles{"TorchScript", ".pt"}};

}  // namespace shardprof

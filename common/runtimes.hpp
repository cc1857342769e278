// The runtimes, as far as the orchestrator knows them. worker/runtimes has the rest.
#pragma once

#include <array>
#include <string_view>

namespace shardprof {

/// Of the layer files of each.
constexpr std::array<std::string_view, 1> layer_extensions{".pt"};

}  // namespace shardprof

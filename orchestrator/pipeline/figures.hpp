// What a pipeline should do, and what it did.
#pragma once

#include "common/messages.hpp"
#include "orchestrator/plan/scenario.hpp"
#include "orchestrator/plan/serving.hpp"

namespace shardprof {

struct StageFigures {
  double time_s = 0;
  double peak_rss_bytes = 0;
  std::optional<double> peak_device_bytes;
  /// Of a measured figure: "driver", or "allocator" with the profile's context added.
  std::string device_source;
  // In generation, where `time_s` is of a token of the largest group:
  double prefill_s = 0;
  double cache_bytes = 0;
  /// Under llama.cpp, whose stages share a process, in place of the peaks.
  struct Buffers {
    double weights_bytes = 0;
    double compute_bytes = 0;
  };
  std::optional<Buffers> buffers;
};

struct Figures {
  double bottleneck_s = 0;
  std::vector<StageFigures> stages;
  std::optional<TokenCost> tokens;  // with one token each, the measured rates are NaN
};

/// On one machine they are copies in memory, and count for nothing.
enum class Transfers { free, as_planned };

Figures predicted_figures(const Scenario& scenario, const Stages& stages, Transfers transfers);

Figures measured_figures(const Scenario& scenario, const Stages& stages,
                         const std::vector<msg::Streamed>& run);

}  // namespace shardprof

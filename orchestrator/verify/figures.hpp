// What a pipeline on this machine should do, and what it did.
#pragma once

#include "common/messages.hpp"
#include "orchestrator/scenario/scenario.hpp"

namespace shardprof {

struct StageFigures {
  double time_s = 0;
  double peak_rss_bytes = 0;
  std::optional<double> peak_device_bytes;
};

struct Figures {
  double bottleneck_s = 0;
  std::vector<StageFigures> stages;
};

/// Transfers count for nothing, as they are copies in memory here.
Figures predicted_figures(const Scenario& scenario, const Stages& stages);

Figures measured_figures(const Scenario& scenario, const Stages& stages,
                         const std::vector<msg::Streamed>& run);

}  // namespace shardprof

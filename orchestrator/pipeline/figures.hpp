// What a pipeline should do, and what it did.
#pragma once

#include "common/messages.hpp"
#include "orchestrator/plan/certainty.hpp"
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
  // In training, where `time_s` is of both passes of a microbatch:
  double forward_s = 0;
  double optimizer_s = 0;
  bool recomputes = false;
};

struct Figures {
  double bottleneck_s = 0;
  std::vector<StageFigures> stages;
  std::optional<TokenCost> tokens;  // with one token each, the measured rates are NaN
  Intervals intervals;              // of a prediction
  std::optional<double> step_s;
  /// Of a measurement: what each main time is the median of, by its key in the output.
  std::map<std::string, std::vector<double>> samples_s;
};

/// On one machine they are copies in memory, and count for nothing.
enum class Transfers { free, as_planned };

/// What our own workers face where the stages run. In training they are one replica, and recompute
/// where the plan does.
Problem problem_as_run(const Scenario& scenario, const Stages& stages, Transfers transfers,
                       bool is_one_machine);

Figures predicted_figures(const Scenario& scenario, const Problem& as_run, const Stages& stages,
                          Block block = {});

/// What each stage is timed with alone: profiled points that the conversations have room for.
std::vector<Workload> reference_workloads(const Scenario& scenario, const Stages& stages);

/// By stage, and then by reference workload.
using AloneTimes = std::vector<std::vector<double>>;

/// The prediction for a machine as fast as it was in those blocks of a run.
Figures figures_after_drift(const Scenario& scenario, Problem as_run, const Stages& stages,
                            const std::vector<AloneTimes>& blocks);

/// By block of a run, and then by stage.
using Streams = std::vector<std::vector<msg::Streamed>>;

Figures measured_figures(const Scenario& scenario, const Stages& stages, const Streams& blocks);

}  // namespace shardprof

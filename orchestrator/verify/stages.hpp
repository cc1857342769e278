// What a pipeline asks of its stages, wherever they run.
#pragma once

#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/process/worker.hpp"
#include "orchestrator/verify/placement.hpp"

namespace shardprof {

/// So that one slot of each queue is checked twice.
constexpr int checked_microbatches = queue_slots + 1;

struct PlacedStage {
  LayerRange layers;
  Place place;
};

struct PipelineRun {
  std::vector<msg::Streamed> stages;
  std::string difference;  // of the outputs from the unsplit chain's; empty if there is none
};

/// "stage 2 (layers 3-7)", for stages counted from 0.
std::string stage_name(std::size_t stage, const LayerRange& layers);

/// For the first stage of a pipeline that has so many queues in all.
msg::Stream stream_through(std::size_t queues, int timed_microbatches);
inline int microbatches_in(const msg::Stream& stream) {
  return stream.warmups + stream.timed + stream.checked;
}

/// Has the last stage's worker run the unsplit chain; returns `PipelineRun::difference`.
std::string check_outputs(Worker& last, const LayerFolder& model,
                          const std::vector<PlacedStage>& stages, msg::Rounding rounding);

/// Tells how long a count has stood still. Time spent suspended does not count.
class Standstill {
 public:
  double seconds_at(std::uint64_t count);

 private:
  std::uint64_t count_ = 0;
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
};

Error timed_out(const std::string& what, double timeout_s);

}  // namespace shardprof

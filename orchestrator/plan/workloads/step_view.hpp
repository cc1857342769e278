// A step of training as tables, and as a picture of its schedule.
#pragma once

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/plan/scenario.hpp"

namespace shardprof {

/// It is empty for none, so that a column with nothing to say is left out.
inline std::string size_if_any(double bytes) { return bytes > 0 ? format_bytes(bytes) : ""; }

/// Lists the stages' times, and then the parts of their memory.
std::string training_stages_tables(const Scenario& scenario, const Stages& stages,
                                   const PipelineCost& cost, const Style& style);

/// Reads one of the `schedule_names`.
Schedule read_schedule(const yaml::Node& node);
/// Returns its name within a sentence.
const char* title_of(Schedule schedule);

/// Returns such a text as "1F1B with 8 microbatches of 4".
std::string step_text(const Step& step, int batch_size);

/// A stretch of a stage's time within a step.
struct Stretch {
  enum class Kind { forward, backward, exchange, optimizer };

  std::size_t stage = 0;
  Kind kind = Kind::forward;
  int microbatch = 0;
  double start_s = 0;
  double end_s = 0;
};

/// An exchange takes in the wait for the other stages, and the all-reduce.
std::vector<Stretch> stretches_of(const Step& step, const std::vector<TrainingStage>& stages);

/// Draws a line for each host, with a letter for what it mostly does in each part of the step.
std::string schedule_picture(const Step& step, const PipelineCost& cost);

}  // namespace shardprof

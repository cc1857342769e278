// The forms in which `plan` and `verify` print their answers.
#pragma once

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/pipeline/figures.hpp"
#include "orchestrator/pipeline/placement.hpp"
#include "orchestrator/pipeline/verify.hpp"
#include "orchestrator/plan/choose_plan.hpp"

namespace shardprof {

/// How a plan compares with the even split. `noise` is as in `EvenSplit`.
struct Gain {
  int hosts = 0;
  bool fits = true;
  double even_s = 0;  // as in `EvenComparison`
  double share = 0;
  std::optional<double> noise;
  bool is_within_limits = true;
};

std::string describe_gain(const Gain& gain);
/// Beside that of llama.cpp's own split.
std::string describe_speed_under_llama_cpp(const Scenario& scenario, const Stages& stages);

/// Both what can be kept up, and the rate while no prompt is in the way.
std::string describe_throughput(const TokenCost& cost, const Generation& generation);
/// Stands in place of a speed, for results of a stand-in.
std::string describe_stand_in(const Results& profile);

std::string plan_table(const Scenario& scenario, const Plan& plan, const Style& style);
/// The model, the batch size and the number of stages.
std::string plan_heading(const Scenario& scenario, const Stages& stages);
/// "25.1 samples/s".
std::string throughput_text(double samples_per_s);
/// "25.1 tokens/s".
std::string token_rate_text(double tokens_per_s);

std::string verify_table(const Verdict& verdict, const Style& style);
std::string verify_json(const Verdict& verdict);

}  // namespace shardprof

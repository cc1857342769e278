// The forms in which `verify` prints what it found.
#pragma once

#include "orchestrator/terminal/style.hpp"
#include "orchestrator/verify/figures.hpp"
#include "orchestrator/verify/placement.hpp"

namespace shardprof {

struct Verdict {
  Stages stages;
  std::vector<Place> places;
  Figures predicted;
  Figures measured;
  int timed_microbatches = 0;
  int checked_microbatches = 0;
  bool outputs_match = false;
};

std::string verify_table(const Scenario& scenario, const Verdict& verdict, const Style& style);
std::string verify_json(const Scenario& scenario, const Verdict& verdict);

}  // namespace shardprof

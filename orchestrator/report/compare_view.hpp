// The forms in which `compare` prints what it found.
#pragma once

#include "orchestrator/compare/comparison.hpp"
#include "orchestrator/terminal/style.hpp"

namespace shardprof {

std::string compare_table(const Comparison& comparison, const std::string& before,
                          const std::string& after, const Style& style);
std::string compare_json(const Comparison& comparison);

}  // namespace shardprof

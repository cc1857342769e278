#pragma once

#include "orchestrator/doctor/checks.hpp"

namespace shardprof {

/// By the times of passes that all do the same work.
Finding judge_passes(const std::vector<double>& passes_s);

/// Times a fixed piece of work for about a second, and watches what else the machine does.
std::vector<Finding> check_noise();

}  // namespace shardprof

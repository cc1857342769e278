// The tables that `plan` and `verify` print, and the JSON of `verify`. They render the summary and
// the metrics that the pipeline names.
#pragma once

#include "orchestrator/pipeline/server_check.hpp"

namespace shardprof {

std::string plan_table(const Pipeline& pipeline, const Style& style);

std::string verify_table(const Verdict& verdict, const Style& style);
std::string verify_json(const Verdict& verdict);

std::string server_table(const ServerVerdict& verdict, const Style& style);
std::string server_json(const ServerVerdict& verdict);

}  // namespace shardprof

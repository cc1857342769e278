// What `tune` prints.
#pragma once

#include "orchestrator/tune/tune.hpp"

namespace shardprof {

std::string tune_table(const Tuning& tuning, const Style& style);
std::string tune_page(const Tuning& tuning, const std::vector<std::string>& warnings);
std::string tune_json(const Tuning& tuning);

}  // namespace shardprof

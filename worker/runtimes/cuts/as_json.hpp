// The choice of cuts as a service to the exporter, which outlines the programs of torch.export.
#pragma once

#include <string>

namespace shardprof {

/// The question has an `outline`. With `at` and `granularity`, the answer has `layers`, under a
/// manifest's keys and with `begin`, and `warnings`. Without, it has each module's `obstacles`.
std::string answer_on_cuts(const std::string& question);

}  // namespace shardprof

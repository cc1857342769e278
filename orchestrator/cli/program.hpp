// What the `main` of shardprof and that of shardprof-fleet share.
#pragma once

#include <functional>

#include "orchestrator/terminal/console.hpp"

namespace shardprof {

/// If stdin, stdout or stderr is closed, the next file opened would take its place.
void fill_standard_descriptors();

/// What `work` returns. If it throws, the error is printed, and decides the status.
int exit_status_of(const std::function<int()>& work, Console& console);

}  // namespace shardprof

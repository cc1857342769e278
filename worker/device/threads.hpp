// Puts the threads that a pass runs on to sleep, and wakes them, whichever OpenMP they belong to.
#pragma once

namespace shardprof {

/// The kernel often continues two threads of a process on one CPU, time after time, and takes
/// longer than a short pass to part them. This leaves each awake on a CPU of its own.
void wake_threads_apart();

/// Call it before a read that may block. Idle threads would spin during that, on cores that another
/// stage may need, so they all sleep until the descriptor is readable.
void sleep_until_readable(int fd);

}  // namespace shardprof

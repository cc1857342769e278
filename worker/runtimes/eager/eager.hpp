// The model's own Python. python/shardprof_export/eager/worker.py has the other side.
#pragma once

#include "worker/runtimes/runtime.hpp"

namespace shardprof {

/// Any worker can hash its files and make their inputs. Only one in Python can load them.
const Runtime& eager_runtime();

/// Lets Python adjust to a new worker. It does nothing in a worker without Python.
void set_up_python();

/// Python calls this as a shard's own work begins, and as it ends.
void mark_own_work();

}  // namespace shardprof

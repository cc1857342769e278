// All that the worker's library exports. The worker's code is in a library, and not in its program,
// so that a Python process can become a worker too.
#pragma once

extern "C" {

int shardprof_worker_main(int argc, char** argv);

// Python calls these.
const char* shardprof_torch_version();
/// Does what the program does for the orchestrator.
int shardprof_serve();
/// See `mark_own_work`.
void shardprof_mark();
}

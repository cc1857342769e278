// All that the worker's library exports.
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

// shardprof-worker. All of it is in a library, since Python becomes a worker by loading that too.

#include "worker/server.hpp"

int main(int argc, char** argv) { return shardprof_worker_main(argc, argv); }

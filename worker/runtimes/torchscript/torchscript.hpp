#pragma once

#include "worker/runtimes/runtime.hpp"

namespace shardprof {

const Runtime& torchscript_runtime();

}  // namespace shardprof

// The runtime for packages that AOTInductor has compiled.
#pragma once

#include "worker/runtimes/runtime.hpp"

namespace shardprof {

const Runtime& aoti_runtime();

msg::Uncompiled find_uncompiled(const msg::FindUncompiled& request);

}  // namespace shardprof

// Tells the profiler which module calls each operator.
//
// The profiler's own module names are lost when the compiler rewrites an operator, and lack those
// of module lists. So a mark goes before each run of operators from one module. It has a side
// effect, so the compiler leaves it in place, and it shows as an event whose name ends in the
// module's.
#pragma once

#include <torch/csrc/jit/api/module.h>

namespace shardprof {

constexpr std::string_view mark_prefix = "shardprof module ";

/// A marked copy of `forward`. `listed_owners` is the file's `owners_record`, if it has one.
torch::jit::Method with_module_marks(const torch::jit::Module& module,
                                     const std::string& listed_owners);

}  // namespace shardprof

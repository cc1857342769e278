#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <vector>

namespace shardprof {

/// The arguments of a method, after `self`, for what the layer before returned: its items in
/// order, or by name from a dict, or the value as a whole where the method takes that.
std::vector<c10::IValue> bind_arguments(const c10::FunctionSchema& method,
                                        const c10::IValue& value);

}  // namespace shardprof

#pragma once

#include <c10/core/ScalarType.h>

#include <string>

namespace shardprof {

/// As Python prints it: "torch.float32".
std::string dtype_name(c10::ScalarType type);

/// Takes any of Python's names, with or without "torch.".
c10::ScalarType parse_dtype(const std::string& name);

}  // namespace shardprof

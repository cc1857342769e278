#pragma once

#include <exception>
#include <string>

namespace shardprof {

/// What went wrong, in one line, without the C++ and TorchScript backtraces that LibTorch adds.
std::string cause_of(const std::exception& error);

}  // namespace shardprof

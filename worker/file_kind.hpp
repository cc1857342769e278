#pragma once

#include <string>

namespace shardprof {

/// For a file that does not open as TorchScript: what it is instead, and what to do about it.
std::string explain_wrong_file(const std::string& path);

}  // namespace shardprof

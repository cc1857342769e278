#pragma once

#include <string>

namespace shardprof::yaml {

/// The same document, line for line, without the spellings that yaml-cpp alone refuses.
std::string for_yaml_cpp(const std::string& document);

}  // namespace shardprof::yaml

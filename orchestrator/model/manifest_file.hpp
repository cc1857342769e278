#pragma once

#include "common/manifest.hpp"
#include "orchestrator/io/files.hpp"

namespace shardprof {

constexpr const char* manifest_name = "manifest.yml";

/// Throws `BadValue`.
Manifest parse_manifest(const std::string& text);
Manifest read_manifest(const fs::path& path);
std::string manifest_text(const Manifest& manifest);

}  // namespace shardprof

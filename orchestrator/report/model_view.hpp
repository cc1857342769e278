// The tables of `split` and `cache`.
#pragma once

#include "common/messages.hpp"
#include "orchestrator/base/terminal.hpp"
#include "orchestrator/model/cache.hpp"

namespace shardprof {

/// Names are printed whole, indented by depth, so that they can be pasted into --at.
std::string modules_table(const msg::ModuleTree& tree, const Style& style);
std::string manifest_table(const Manifest& manifest, const Style& style);

std::string cache_table(const std::vector<CacheEntry>& entries, const Style& style);
std::string cache_summary(const std::vector<CacheEntry>& entries);

}  // namespace shardprof

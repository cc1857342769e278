// Reads a Chrome trace one event at a time, gzipped or not.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "orchestrator/base/files.hpp"

namespace shardprof {

struct ChromeEvent {
  std::string name;
  std::string category;
  std::string phase;  // "X" for a complete event, "B" and "E" for a beginning and an end
  std::string process;
  std::string thread;
  std::optional<std::int64_t> start_ns;
  std::optional<std::int64_t> duration_ns;
  std::uint64_t external_id = 0;
};

/// Takes an object with `traceEvents`, or a bare list, which the format allows to be left open.
/// Throws `Error` on anything else.
void read_chrome_trace(const fs::path& path, const std::function<void(const ChromeEvent&)>& take);

}  // namespace shardprof

// Whether this installation and this machine can take a good profile.
#pragma once

#include <string>
#include <vector>

namespace shardprof {

struct Finding {
  /// A warning is of something that only some uses need, or that makes times less sure.
  enum class Status { ok, warning, failed };

  std::string topic;
  Status status = Status::ok;
  std::string text;
};

/// `device` must work, unless it is empty; `libraries` are loaded into each worker.
std::vector<Finding> check_installation(const std::string& device,
                                        const std::vector<std::string>& libraries);

}  // namespace shardprof

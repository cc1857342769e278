// Whether this installation and this machine can take a good profile.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "orchestrator/base/terminal.hpp"

namespace shardprof {

struct Finding {
  /// A warning is of something that only some uses need, or that makes times less sure.
  enum class Status { ok, warning, failed };

  std::string topic;
  Status status = Status::ok;
  std::string text;

  const char* status_word() const {
    return std::array{"ok", "warning", "failed"}.at(static_cast<std::size_t>(status));
  }
};

/// `device` must work, unless it is empty; `libraries` are loaded into each worker.
std::vector<Finding> check_installation(const std::string& device,
                                        const std::vector<std::string>& libraries);

/// By the times of passes that all do the same work.
Finding judge_passes(const std::vector<double>& passes_s);

bool has_failed(const std::vector<Finding>& findings);
std::string findings_table(const std::vector<Finding>& findings, const Style& style);
std::string findings_json(const std::vector<Finding>& findings);

// Whether a device is measured rightly: `profile` and `verify` on a model of known cost.

/// A wrong count of bytes is a failure. A time that is off is a warning, as other work can cause
/// it.
std::vector<Finding> run_selftest(const std::string& device,
                                  const std::vector<std::string>& libraries);

}  // namespace shardprof

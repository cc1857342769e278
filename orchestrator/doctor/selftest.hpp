// Whether a device is measured rightly: `profile` and `verify` on a model of known cost.
#pragma once

#include "orchestrator/doctor/checks.hpp"

namespace shardprof {

/// A wrong count of bytes is a failure. A time that is off is a warning, as other work can cause
/// it.
std::vector<Finding> run_selftest(const std::string& device,
                                  const std::vector<std::string>& libraries);

}  // namespace shardprof

#pragma once

#include "orchestrator/commands/profile_platform.hpp"
#include "orchestrator/io/output_file.hpp"
#include "orchestrator/watch/sampler.hpp"

namespace shardprof {

/// Takes the timeline and the trace of one sweep, as far as the command asks for them.
class Watch {
 public:
  Watch(const ProfileCommand& command, const Platform& platform, Console& console);

  SweepLog& log() { return log_; }
  /// Saves the timeline in the results, and writes the trace if there is a file for it.
  void finish(ResultsStore& store, const std::optional<OutputFile>& trace);

 private:
  SweepLog log_;
  std::optional<Sampler> sampler_;
};

}  // namespace shardprof

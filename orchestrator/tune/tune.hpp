// `tune`: from the names of models to a recommendation. It finds the files and the devices, has the
// one sweep measure what is not known yet, and asks the one planner about each file.
#pragma once

#include "orchestrator/model/gguf_headers.hpp"
#include "orchestrator/pipeline/verify.hpp"
#include "orchestrator/tune/hardware.hpp"

namespace shardprof {

struct TunedFile {
  NamedGguf file;
  std::optional<HeaderCopy> header;
  std::unique_ptr<Pipeline> pipeline;  // It is null unless the file fits.
  Json plan;                           // This is as `plan --format json` has it.
  std::string flags;
  int longest_context = 0;
  std::string obstacle;     // This says why there is no plan.
  bool has_failed = false;  // Otherwise the obstacle is a lack of memory.

  std::string quantisation() const;
  /// This is the speed that each user sees.
  double tokens_per_s() const { return 1 / plan.at("tpot_s").get<double>(); }
  /// Returns the share by which llama.cpp's default takes longer for the answer, if that is known.
  std::optional<double> gain() const;
  /// Returns a command for a shell, which starts llama-server.
  std::string command() const;
};

struct Tuning {
  // For GGUF files:
  std::vector<TunedFile> files;  // The smallest comes first.
  std::size_t recommended = 0;
  std::string rule;   // This says why it is that one.
  std::string limit;  // This says what keeps it from being faster.
  // For a model of transformers:
  std::unique_ptr<Pipeline> device_map;

  std::optional<Verdict> verdict;
  std::string verify_failure;
};

/// It throws if nothing fits, and says what would.
Tuning tune(const TuneRequest& request, Console& console);

}  // namespace shardprof

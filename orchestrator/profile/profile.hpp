// Profiling a model on this machine, into one results file for each batch size.
#pragma once

#include "orchestrator/profile/host.hpp"
#include "orchestrator/profile/llama_trial.hpp"
#include "orchestrator/profile/row_extras.hpp"
#include "orchestrator/profile/setup.hpp"

namespace shardprof {

constexpr const char* default_results = "profiler_results.yml";

/// How a profile measures as little as a plan needs.
struct Brief {
  /// These are results of other GGUF files of the model, with the same device and settings.
  std::vector<fs::path> relatives;
  Compared compared = Compared::all;
  std::optional<LlamaTrial> trial;  // If there is one, it takes the place of the profile's own.
};

struct ProfileRequest {
  std::string results = default_results;
  ModelRequest model;
  HostRequest host;
  Modes modes{.individual = true};
  std::vector<int> degrees;      // These are the degrees of tensor parallelism above 1, in order.
  std::vector<int> batch_sizes;  // empty: the model's or the inputs' own, else the default
  StoppingRule rule;
  Labels labels;
  bool force = false;
  std::optional<bool> distinct;  // empty: only for a model that does not fit
  std::optional<bool> trial;     // empty: unless the sweep is a quick one
  std::optional<Brief> brief;
  Extras extras;
  bool timeline = false;
  std::string trace;
  std::string config;  // the file that any of this came from

  /// Those that it names and only reads.
  std::vector<fs::path> input_files() const;
};

/// Gives each file's results to `show` when its sweep has ended. False if a layer has failed.
bool run_profile(const ProfileRequest& request, const std::function<void(const Results&)>& show,
                 Console& console);

}  // namespace shardprof

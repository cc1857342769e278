// What has changed between two sets of results, beyond what two runs differ by anyway.
#pragma once

#include <set>

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/results/conflicts.hpp"

namespace shardprof {

struct Change {
  double before = 0;
  double after = 0;
  double noise = 0;  // as a share
  bool is_real = false;
  /// Of a layer's time: what `after` is multiplied by once slow rounds are allowed for on both
  /// sides.
  double correction = 1;

  /// Infinite for something out of nothing.
  double share() const { return before == after ? 0 : after / before - 1; }
};

/// On each side where a layer was not measured, the one whose figures it has.
struct SameAs {
  std::optional<int> before;
  std::optional<int> after;
};

struct LayerChange {
  int layer = 0;  // as the later results count
  std::string name;
  Change time_s;
  Change memory_bytes;
  /// The other kinds of memory that both rows have, by their keys.
  std::vector<std::pair<std::string, Change>> other_memory;
  std::optional<Change> prefill_s;  // in generation, of the longest prompt that both have
  SameAs same_as;
};

/// Of a range, of the runtime, or of a layer at a further point.
struct OtherChange {
  std::string subject;  // such as "layers 1-4"
  std::string key;
  Change change;

  bool is_time() const { return key == "time"; }
};

struct Comparison {
  std::vector<LayerChange> layers;
  Change total_time_s;
  Change total_memory_bytes;
  /// In generation: the total time at each further point that both have.
  std::vector<std::pair<Workload, Change>> points;
  std::vector<OtherChange> others;
  std::set<std::string> keys_only_before;  // kinds of memory
  /// How much of the change that most layers share is put down to the machine.
  double drift = 0;
  bool ignores_drift = false;
  std::vector<int> only_before;
  std::vector<int> only_after;
  bool has_same_layers = true;        // else layers are matched by name
  std::vector<Conflict> differences;  // in the model, the system and the settings
};

/// With `ignores_drift`, any change in time that most layers share is put down to the machine.
Comparison compare_results(const Results& before, const Results& after, bool ignores_drift = false);

struct ResultsFile {
  std::string path;
  Results results;
};
ResultsFile read_with_layers(const std::string& path, Console& console);
/// Throws if the files have no layer in common.
Comparison compare_files(const ResultsFile& first, const ResultsFile& second, bool ignores_drift,
                         Console& console);

// The forms in which `compare` prints what it found.

std::string compare_table(const Comparison& comparison, const std::string& before,
                          const std::string& after, const Style& style);
std::string compare_json(const Comparison& comparison);

}  // namespace shardprof

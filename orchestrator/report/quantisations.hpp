// Sets the results of several files of one model side by side, to choose a quantisation by.
#pragma once

#include "orchestrator/report/comparison.hpp"

namespace shardprof {

/// On the one host that was profiled.
struct Quantisation {
  std::string file;
  std::string name;
  std::uint64_t weights_bytes = 0;
  std::string flash_attention;
  double prompt_tokens_per_s = 0;
  double tokens_per_s = 0;
  int max_context = 0;  // 0 if not even the weights fit
};

struct SideBySide {
  Generation generation;  // the first file's, at which all are judged
  std::vector<Quantisation> files;
};

/// Whether they are of other GGUF files, and not runs of the same.
bool are_of_other_files(const Results& first, const Results& second);

/// `memory_bytes` is by default that of each file's machine or device. Throws unless all are whole
/// results of generation.
SideBySide set_side_by_side(const std::vector<ResultsFile>& files,
                            std::optional<double> memory_bytes, Console& console);

std::string side_by_side_table(const SideBySide& all, const Style& style);
/// Adds them to an object in JSON.
std::string side_by_side_json(const SideBySide& all, const std::string& object);

}  // namespace shardprof

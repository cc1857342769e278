// Whether two sets of results may share a file: their numbers must be ones that can be summed.
#pragma once

#include <string>
#include <vector>

#include "orchestrator/results/results.hpp"

namespace shardprof {

/// Something in which two sets of results differ, with the value that each has.
struct Conflict {
  std::string what;
  std::string first;
  std::string second;
};

/// What either does not record cannot conflict.
std::vector<Conflict> find_conflicts(const Results& first, const Results& second);

/// Those that show the results to be of two models, on any machines and at any batch sizes. The
/// values of the weights may differ, as they change no cost.
std::vector<Conflict> find_model_conflicts(const Results& first, const Results& second);

/// Whether a name or a hash shows them to be of one model.
bool are_known_alike(const Results& first, const Results& second);

/// Those that would show even between machines: in the model, the batch size, and what the layers
/// pass on.
std::vector<Conflict> find_layer_conflicts(const Results& first, const Results& second);

/// What may change times, yet does not bar results from sharing a file.
std::vector<Conflict> find_differences(const Results& first, const Results& second);

/// Everything in the description that differs, or that only one of them has.
std::vector<Conflict> find_all_differences(const Results& first, const Results& second);

/// "batch size: 8 in a.yml, 4 in this run; ...".
std::string describe_conflicts(const std::vector<Conflict>& conflicts, const std::string& first,
                               const std::string& second);

/// Gives `results` what only `other` says of the model, machine, settings and inputs, and its
/// unknown keys. The two must not conflict.
void adopt_description(Results& results, const Results& other);

/// False if the layers of only one refer to their weights, so that the hashes tell nothing.
bool has_like_hashes(const Results& first, const Results& second);

}  // namespace shardprof

// Results with a finished row for every layer, as schedulers need them.
#pragma once

#include "orchestrator/io/files.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

/// "layer 3, layers 5-7": those that pass the test, which gets each layer's row or null.
std::string layers_where(const Results& results, bool (*test)(const Row*));
/// Empty if every layer has a row.
std::string missing_layers(const Results& results);

/// Throws, listing the layers that are missing or unfinished.
Results read_whole_profile(const fs::path& path);

/// Per sample.
double count_elements(const std::vector<Shape>& shapes);

/// Of one batch, by its shapes where the row does not say.
double output_bytes(const Results& results, const Row& row);

/// Of one batch: what enters layer 1, then what leaves each layer.
std::vector<double> bytes_at_cuts(const Results& whole);

}  // namespace shardprof

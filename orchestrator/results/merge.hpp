#pragma once

#include <string>
#include <vector>

#include "orchestrator/results/results.hpp"

namespace shardprof {

/// Joins the rows of the files, and of `output` if that exists, in `output`. Throws, naming two
/// files and their values, if they conflict. Of two rows for one range it keeps the finished one,
/// else the one with more samples, else the earlier; `notes` is told of each measurement that is
/// left out.
Results merge_files(const std::vector<std::string>& paths, const std::string& output,
                    std::vector<std::string>& notes);

}  // namespace shardprof

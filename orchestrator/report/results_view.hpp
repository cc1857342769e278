// The forms in which `show` prints results.
#pragma once

#include <string>

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

/// The long tables, which are printed only when asked for.
struct Details {
  bool operators = false;
  bool memory = false;
};

std::string results_table(const Results& results, const Style& style, const Details& details = {});
void warn_of_absent_details(const Results& results, const Details& details, Console& console);
/// The model and the main settings.
std::string results_heading(const Results& results);
/// The lines below the table.
std::string results_notes(const Results& results, const Style& style);
/// The whole file, under the same keys.
std::string results_json(const Results& results);
/// One line per layer, then per range.
std::string results_csv(const Results& results);

}  // namespace shardprof

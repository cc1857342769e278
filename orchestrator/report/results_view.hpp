// The forms in which `show` prints results.
#pragma once

#include <set>
#include <string>

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/results/results.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {

/// The long tables, which are printed only when asked for.
struct Details {
  bool operators = false;
  bool memory = false;
  bool parts = false;
};

std::string results_table(const Results& results, const Style& style, const Details& details = {});
void warn_of_absent_details(const Results& results, const Details& details, Console& console);
/// The model and the main settings.
std::string results_heading(const Results& results);
/// The lines below the table.
std::string results_notes(const Results& results, const Style& style);
/// How well the row's median is known; empty with one sample.
std::string margin_cell(const Row& row);
/// Returns the interval of `time_s`, which is the median of these samples or that of the row's
/// pool.
MedianInterval interval_of(const Row& row, const std::vector<double>& samples_s, double time_s);
/// Empty for a row that was measured.
std::string same_as_cell(const Row& row);
/// Empty for a stand-in, whose total would be taken for the model's time.
std::string total_time_cell(const Results& results, double seconds);
/// "1-4, 9".
std::string layers_cell(const std::set<int>& layers);
/// The whole file, under the same keys, and the parts if they are asked for.
std::string results_json(const Results& results, const Details& details = {});
/// One line per layer, then per range; or per operator of each; or per part.
std::string results_csv(const Results& results, const Details& details = {});

}  // namespace shardprof

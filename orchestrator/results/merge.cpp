#include "orchestrator/results/merge.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "orchestrator/io/numbers.hpp"
#include "orchestrator/results/conflicts.hpp"

namespace shardprof {
namespace {

void check_pairs(const std::vector<NamedResults>& parts) {
  for (auto first = parts.begin(); first != parts.end(); ++first) {
    for (auto second = first + 1; second != parts.end(); ++second) {
      const std::vector<Conflict> conflicts = find_conflicts(first->results, second->results);
      if (conflicts.empty()) continue;
      throw Error("cannot merge results that differ in " +
                  describe_conflicts(conflicts, first->name, second->name));
    }
  }
}

/// Whether `row` is an earlier or the same state of `other`.
bool is_part_of(const Row& row, const Row& other) {
  const std::vector<double>& samples = row.samples.total_s;
  if (samples.empty()) return row.time_s == other.time_s && row.memory_mb == other.memory_mb;
  return std::ranges::mismatch(samples, other.samples.total_s).in1 == samples.end();
}

Rows merge_rows(const std::vector<NamedResults>& parts, Rows Results::* list,
                std::vector<std::string>& notes) {
  struct Origin {
    const std::string* name;
    const Row* row;
  };
  std::map<LayerRange, Origin> chosen;
  for (const NamedResults& part : parts) {
    for (const auto& [range, row] : part.results.*list) {
      Origin other{&part.name, &row};
      Origin& kept = chosen.emplace(range, other).first->second;
      if (!kept.row->is_finished() && row.progress() > kept.row->progress()) std::swap(kept, other);
      if (is_part_of(*other.row, *kept.row)) continue;
      notes.push_back(fmt::format("{} is measured twice; keeping {} from {}, not {} from {}",
                                  to_string(range), format_seconds(kept.row->time_s), *kept.name,
                                  format_seconds(other.row->time_s), *other.name));
    }
  }
  Rows rows;
  for (const auto& [range, origin] : chosen) rows.emplace(range, *origin.row);
  for (const NamedResults& part : parts) {
    for (const auto& [range, row] : part.results.*list)
      rows.at(range).insight.fill_from(row.insight);
  }
  return rows;
}

}  // namespace

Results merge_results(const std::vector<NamedResults>& parts, std::vector<std::string>& notes) {
  check_pairs(parts);
  Results merged;
  for (const NamedResults& part : parts) {
    if (const auto differences = find_differences(merged, part.results); !differences.empty()) {
      notes.push_back("the files were measured differently, so their times may not compare: " +
                      describe_conflicts(differences, "the result", part.name));
    }
    adopt_description(merged, part.results);
    merged.failures.insert(part.results.failures.begin(), part.results.failures.end());
  }
  merged.layer_rows = merge_rows(parts, &Results::layer_rows, notes);
  merged.range_rows = merge_rows(parts, &Results::range_rows, notes);
  std::erase_if(merged.failures,
                [&](const auto& failure) { return merged.has_row(failure.first); });
  return merged;
}

}  // namespace shardprof

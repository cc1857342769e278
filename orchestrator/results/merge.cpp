#include "orchestrator/results/merge.hpp"

#include <algorithm>
#include <fmt/format.h>

#include "orchestrator/base/output_file.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {
namespace {

struct NamedResults {
  std::string name;
  Results results;
};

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
      const bool is_final = kept.row->is_finished() && !kept.row->same_as;
      if (!is_final && row.progress() > kept.row->progress()) std::swap(kept, other);
      if (other.row->same_as || is_part_of(*other.row, *kept.row)) continue;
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

/// A refined range corrects the layers of its own file, and no others.
void drop_foreign_refined(NamedResults& part, const Rows& layers, std::vector<std::string>& notes) {
  const auto is_own = [&](const auto& entry) {
    const Row* own = part.results.layer_row(entry.first.first);
    return own != nullptr && is_part_of(*own, entry.second);
  };
  if (std::ranges::all_of(layers, is_own)) return;
  if (std::erase_if(part.results.range_rows, [](const auto& one) { return one.second.refined; }) >
      0)
    notes.push_back("leaving out the refined ranges of " + part.name +
                    ", as other layers are kept");
}

Results merge_results(std::vector<NamedResults> parts, std::vector<std::string>& notes) {
  check_pairs(parts);
  Results merged;
  for (const NamedResults& part : parts) {
    if (const auto differences = find_differences(merged, part.results); !differences.empty()) {
      notes.push_back("the files were measured differently, so their times may not compare: " +
                      describe_conflicts(differences, "the result", part.name));
    }
    std::ranges::copy(part.results.unused_keys, std::back_inserter(notes));
    adopt_description(merged, part.results);
    merged.failures.insert(part.results.failures.begin(), part.results.failures.end());
  }
  merged.layer_rows = merge_rows(parts, &Results::layer_rows, notes);
  for (NamedResults& part : parts) drop_foreign_refined(part, merged.layer_rows, notes);
  merged.range_rows = merge_rows(parts, &Results::range_rows, notes);
  std::erase_if(merged.failures,
                [&](const auto& failure) { return merged.has_row(failure.first); });
  std::map<int, std::vector<NamedResults>> shares;
  for (NamedResults& part : parts) {
    for (Results& share : part.results.shares) {
      std::vector<NamedResults>& alike = shares[share.degree()];
      alike.push_back({part.name, std::move(share)});
    }
  }
  merged.shares.clear();
  for (auto& [degree, alike] : shares) merged.put_share(merge_results(std::move(alike), notes));
  return merged;
}

}  // namespace

Results merge_files(const std::vector<std::string>& paths, const std::string& output,
                    std::vector<std::string>& notes) {
  std::vector<NamedResults> parts;
  parts.reserve(paths.size() + 1);
  for (const std::string& path : paths) parts.push_back({path, read_results(path)});

  const OutputFile file(output, OutputFile::read_first);
  Results merged;
  file.update([&] {
    // It comes first, since its rows are the only ones that this command could destroy.
    if (fs::exists(file.path()) && !fs::is_empty(file.path())) {
      std::erase_if(parts,
                    [&](const auto& part) { return fs::equivalent(part.name, file.path()); });
      parts.insert(parts.begin(), {output, read_results(output)});
    }
    merged = merge_results(parts, notes);
    return write_document(results_to_yaml(merged));
  });
  return merged;
}

}  // namespace shardprof

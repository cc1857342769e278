#include "orchestrator/results/store.hpp"

#include <algorithm>
#include <ctime>

#include "common/hasher.hpp"
#include "orchestrator/base/signals.hpp"
#include "orchestrator/base/yaml.hpp"
#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {
namespace {

void lay_over(Rows& rows, const Rows& own) {
  for (const auto& [range, row] : own) {
    const auto [place, is_new] = rows.emplace(range, row);
    Row& theirs = place->second;
    // Another run may have got further with the same layer.
    if (is_new || theirs.progress() > row.progress()) continue;
    yaml::Node unknown_keys = std::move(theirs.other);
    theirs = row;
    theirs.other = std::move(unknown_keys);
  }
}

/// A failed range has no row, yet the failure costs neither its samples nor a finished row.
void add_failure(Results& results, const LayerRange& range, const Failure& met,
                 const Results& outdated) {
  Failure& failure = results.failures[range];
  failure.cause = met.cause;
  failure.too_large = met.too_large;
  bool is_moot = false;
  for (Rows Results::* list : {&Results::layer_rows, &Results::range_rows}) {
    Rows& rows = results.*list;
    const auto row = rows.find(range);
    if (row == rows.end() || row->second.outdated) continue;
    if (row->second.complete) {
      is_moot = true;  // it only ran to feed a later layer, or another run has finished it
      continue;
    }
    failure.samples = std::move(row->second.samples);
    rows.erase(row);
    if (const auto old = (outdated.*list).find(range); old != (outdated.*list).end()) {
      rows.insert(*old);
    }
  }
  if (is_moot && failure.samples.total_s.empty()) results.failures.erase(range);
}

void drop_refined(Results& results) {
  std::erase_if(results.range_rows, [](const auto& entry) { return entry.second.refined; });
}

/// Marks the chosen rows, and returns them.
Rows mark_outdated(Rows& rows, const std::set<LayerRange>& chosen) {
  Rows marked;
  for (auto& [range, row] : rows) {
    if (!chosen.contains(range)) continue;
    row.outdated = true;
    marked.emplace(range, row);
  }
  return marked;
}

}  // namespace

ResultsStore::ResultsStore(const fs::path& path, int degree)
    : name_(path.string()), file_(path, OutputFile::read_first), degree_(degree) {
  read_if_changed();
}

void ResultsStore::begin(Results description) {
  own_ = std::move(description);
  fits_saved();
}

void ResultsStore::outdate(const std::set<LayerRange>& layers, const std::set<LayerRange>& ranges) {
  if (saved() == nullptr) return;
  save_with([&](Results& results) {
    // These would go on describing the new rows by how the machine was then.
    if (!layers.empty()) {
      drop_refined(results);
      results.runtime.reference_s.reset();
    }
    outdated_.layer_rows = mark_outdated(results.layer_rows, layers);
    outdated_.range_rows = mark_outdated(results.range_rows, ranges);
    for (auto& [range, failure] : results.failures) {
      if (layers.contains(range) || ranges.contains(range)) failure.samples = {};
    }
    if (outdated_.layer_rows.size() == results.layer_rows.size() &&
        outdated_.range_rows.size() == results.range_rows.size()) {
      results.system = filled_from(own_.system, results.system);
      results.settings = filled_from(own_.settings, results.settings);
      results.runtime = filled_from(own_.runtime, results.runtime);
      results.settings.trial = own_.settings.trial;
      results.runtime.hand_over.clear();
      results.trial.clear();
      results.warnings = own_.warnings;
    }
    // The new rows get real outputs where an earlier run started.
    std::erase_if(results.inputs, [&](const auto& entry) {
      return layers.contains({entry.first, entry.first}) && !own_.inputs.contains(entry.first);
    });
  });
}

void ResultsStore::drop_refined_ranges() { save_with(drop_refined); }

void ResultsStore::put(RowUpdates updates) {
  for (auto& [range, as_layer, row] : updates.rows) {
    (as_layer ? own_.layer_rows : own_.range_rows)[range] = std::move(row);
  }
  for (auto& [range, cause, too_large] : updates.failures)
    own_.failures[range] = {valid_utf8(cause), too_large};
  own_.add_warnings(updates.warnings);
  if (updates.resident_bytes) own_.runtime.resident_bytes = updates.resident_bytes;
  if (updates.llama_trial) own_.runtime.llama_cpp = std::move(updates.llama_trial);
}

void ResultsStore::save() {
  save_with([](Results& /*results*/) {});
}

void ResultsStore::save_description() {
  const auto is_new = [&](const yaml::Node& label) {
    return saved() != nullptr && saved()->labels.find(label.key) == nullptr;
  };
  if (saved() == nullptr) return;
  const Results next = merged();
  const auto model_text = [](const Settings& all) {
    return all.model_path.text() + all.model_source.text() + all.config_hash.text() +
           all.checkpoint.text();
  };
  if (next.structure != saved()->structure ||
      model_text(next.settings) != model_text(saved()->settings) ||
      std::ranges::any_of(own_.labels.items, is_new))
    save();
}

void ResultsStore::save_with(const std::function<void(Results&)>& change) {
  Results next;
  std::string hash;
  file_.update([&] {
    read_if_changed();
    next = merged();
    change(next);
    if (degree_ > 1) {
      if (!whole_) throw Error(name_ + " lacks the whole model's rows; run the command again");
      next.put_share(std::exchange(next, *whole_));
    }
    std::string text = write_document(results_to_yaml(next));
    hash = hash_of(text);
    return text;
  });
  whole_ = std::move(next);
  saved_hash_ = hash;
}

Results ResultsStore::merged() const {
  Results merged = fits_saved()
                       ? *saved()
                       : Results{.other = saved() != nullptr ? saved()->other : yaml::Node()};
  // Inputs that led to no row, say for a mistyped shape, must not bar the run that corrects them.
  const std::map<int, Inputs> recorded_inputs = merged.inputs;
  adopt_description(merged, own_);
  if (!own_.has_measurements()) merged.inputs = recorded_inputs;
  // The model may have moved.
  merged.settings.model_path = own_.settings.model_path;
  if (own_.settings.model_source) merged.settings.model_source = own_.settings.model_source;
  if (!own_.structure.empty()) merged.structure = own_.structure;
  if (!own_.runtime.hand_over.empty()) merged.runtime.hand_over = own_.runtime.hand_over;
  if (!own_.runtime.collectives.empty()) merged.runtime.collectives = own_.runtime.collectives;
  if (own_.runtime.llama_cpp) merged.runtime.llama_cpp = own_.runtime.llama_cpp;
  if (!own_.trial.empty()) merged.trial = own_.trial;
  if (!own_.timeline.empty()) merged.timeline = own_.timeline;
  lay_over(merged.layer_rows, own_.layer_rows);
  lay_over(merged.range_rows, own_.range_rows);
  std::erase_if(merged.failures, [&](const auto& failure) {
    return own_.has_row(failure.first) && !own_.failures.contains(failure.first);
  });
  for (const auto& [range, failure] : own_.failures) {
    add_failure(merged, range, failure, outdated_);
  }
  return merged;
}

void ResultsStore::read_if_changed() {
  // An empty file, such as mktemp makes, holds nothing that could be lost.
  const std::string text = fs::exists(file_.path()) ? read_file(file_.path()) : "";
  const std::string hash = hash_of(text);
  if (text.empty() || hash == saved_hash_) return;
  whole_ = parse_results_of(name_, text);
  saved_hash_ = hash;
}

bool ResultsStore::fits_saved() const {
  if (saved() == nullptr) return false;
  const std::vector<Conflict> conflicts = find_conflicts(*saved(), own_);
  if (conflicts.empty() || !saved()->has_measurements()) return conflicts.empty();
  throw Error("cannot add to " + name_ + ", which holds other measurements (" +
              describe_conflicts(conflicts, "the file", "this run") +
              "); name another output with -o, or delete this file");
}

void SavePacer::note_change() {
  if (!oldest_change_) oldest_change_ = Clock::now();
}

void SavePacer::save_if_due(Seconds margin) {
  if (!oldest_change_) return;
  const auto due = std::max(*oldest_change_ + delay_, last_save_ + rest_);
  if (is_interrupted() || Clock::now() + margin >= due) save();
}

void SavePacer::save() {
  constexpr int work_per_save = 10;
  if (!oldest_change_) return;
  // CPU time is the measure, as one slow disk write or a suspension says nothing of the next save.
  const std::clock_t start = std::clock();
  save_();
  oldest_change_.reset();
  last_save_ = Clock::now();
  rest_ = work_per_save * Seconds(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
}

void SavePacer::saving(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    save();
    throw;
  }
  save();
}

}  // namespace shardprof

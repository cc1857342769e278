#include "orchestrator/results/store.hpp"

#include "common/hasher.hpp"
#include "orchestrator/io/document.hpp"
#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {
namespace {

void lay_over(Rows& rows, const Rows& own, bool replace) {
  for (const auto& [range, row] : own) {
    const auto [place, is_new] = rows.emplace(range, row);
    Row& theirs = place->second;
    // Another run may have got further with the same layer.
    if (is_new || (!replace && theirs.progress() > row.progress())) continue;
    yaml::Node unknown_keys = std::move(theirs.source);
    theirs = row;
    theirs.source = std::move(unknown_keys);
  }
}

/// A failed range has no row, but a failure never costs one that an earlier run finished.
void add_failure(Results& results, const LayerRange& range, const Failure& failure) {
  for (Rows* rows : {&results.layer_rows, &results.range_rows}) {
    if (rows->contains(range) && !rows->at(range).complete) rows->erase(range);
  }
  results.failures[range].cause = failure.cause;
}

}  // namespace

ResultsStore::ResultsStore(const fs::path& path) : name_(path.string()), file_(path) {
  read_if_changed();
}

void ResultsStore::begin(Results description, bool replace) {
  own_ = std::move(description);
  replace_ = replace;
  fits_saved();
}

void ResultsStore::put_layer(int layer, Row row) {
  own_.layer_rows[{layer, layer}] = std::move(row);
}

void ResultsStore::put_range(const LayerRange& range, Row row) {
  own_.range_rows[range] = std::move(row);
}

void ResultsStore::put_failure(const LayerRange& range, const std::string& cause) {
  own_.layer_rows.erase(range);
  own_.range_rows.erase(range);
  own_.failures[range] = {cause};
}

void ResultsStore::save() {
  Results next;
  std::string hash;
  file_.update([&] {
    read_if_changed();
    next = merged();
    std::string text = write_document(results_to_yaml(next));
    hash = hash_of(text);
    return text;
  });
  saved_ = std::move(next);
  saved_hash_ = hash;
}

Results ResultsStore::merged() const {
  Results merged =
      fits_saved() ? *saved_ : Results{.source = saved_ ? saved_->source : yaml::Node()};
  // Inputs that led to no row, say for a mistyped shape, must not bar the run that corrects them.
  const std::map<int, Inputs> recorded_inputs = merged.inputs;
  adopt_description(merged, own_);
  if (!own_.has_rows()) merged.inputs = recorded_inputs;
  lay_over(merged.layer_rows, own_.layer_rows, replace_);
  lay_over(merged.range_rows, own_.range_rows, replace_);
  std::erase_if(merged.failures, [&](const auto& failure) { return own_.has_row(failure.first); });
  for (const auto& [range, failure] : own_.failures) add_failure(merged, range, failure);
  return merged;
}

void ResultsStore::read_if_changed() {
  // An empty file, such as mktemp makes, holds nothing that could be lost.
  const std::string text = fs::exists(file_.path()) ? read_file(file_.path()) : "";
  const std::string hash = hash_of(text);
  if (text.empty() || hash == saved_hash_) return;
  saved_ = yaml::in_file(name_, [&] { return parse_results(text); });
  saved_hash_ = hash;
}

bool ResultsStore::fits_saved() const {
  if (!saved_) return false;
  const std::vector<Conflict> conflicts = find_conflicts(*saved_, own_);
  if (conflicts.empty() || !saved_->has_rows()) return conflicts.empty();
  throw Error("cannot add to " + name_ + ", which holds other measurements (" +
              describe_conflicts(conflicts, "the file", "this run") +
              "); name another file with -o, or delete this one");
}

}  // namespace shardprof

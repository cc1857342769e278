#include "fleet/survey/row_keeper.hpp"

#include <fmt/format.h>

#include "orchestrator/io/numbers.hpp"

namespace shardprof::fleet {

void RowKeeper::hear(const std::string& host, ResultsStore& store, News news) {
  std::vector<std::string> announcements;
  for (auto& [range, as_layer, row] : news.rows) {
    row.host = host;
    if (!row.complete || !finished_.emplace(host, range).second) continue;
    announcements.push_back(fmt::format("{} on {}: {}, {}", to_string(range), host,
                                        format_seconds(row.time_s),
                                        format_bytes(row.memory_mb * 1e6)));
  }
  for (News::Failed& failure : news.failures) failure.cause += " (on " + host + ")";
  const bool has_failed = !news.failures.empty();
  has_failures_ = has_failures_ || has_failed;
  store.put(std::move(news));
  changed_.insert(&store);
  pacer_.note_change();
  if (has_failed || !announcements.empty()) pacer_.save();
  for (const std::string& line : announcements) console_.note(line);
}

void RowKeeper::save_if_due(bool is_quiet) {
  // Passes on this machine may leave no pause for longer than this.
  constexpr SavePacer::Seconds overdue{5};
  pacer_.save_if_due(is_quiet ? SavePacer::Seconds(0) : -overdue);
}

void RowKeeper::save() {
  for (ResultsStore* store : changed_) store->save();
  changed_.clear();
}

}  // namespace shardprof::fleet

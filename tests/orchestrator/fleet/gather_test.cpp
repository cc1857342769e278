#include "orchestrator/fleet/gather.hpp"

#include <gmock/gmock.h>

#include "orchestrator/results/results_file.hpp"
#include "tests/support/scratch_folder.hpp"

namespace shardprof::fleet {
namespace {

TEST(RowCollector, HasAFinishedRowOnDiskBeforeMpiIsCalledAgain) {
  const ScratchFolder folder;
  const fs::path path = folder.path() / "results.yml";
  Results description = parse_results(read_file(FIXTURES "/results-v1.yml"));
  Row row = description.layer_rows.at({1, 1});
  description.layer_rows.clear();
  description.range_rows.clear();
  description.failures.clear();
  ResultsStore store(path);
  store.begin(description);
  Console console;
  RowCollector collector(console);

  row.complete = false;
  collector.receive("b", store, {.rows = {{{1, 1}, true, row}}});
  EXPECT_FALSE(fs::exists(path));
  row.complete = true;
  collector.receive("b", store, {.rows = {{{1, 1}, true, row}}});
  const Row saved = parse_results(read_file(path)).layer_rows.at({1, 1});
  EXPECT_TRUE(saved.complete);
  EXPECT_EQ(saved.host, "b");
}

}  // namespace
}  // namespace shardprof::fleet

#include "orchestrator/plan/planner.hpp"

#include "orchestrator/plan/bounded_search.hpp"
#include "orchestrator/plan/exact_search.hpp"

namespace shardprof {

Plan find_plan(const Problem& problem, double largest_exact) {
  const StageTable table(problem);
  if (exact_search_size(table) <= largest_exact) {
    return {table.stages_of(find_best_route(table).value_or(Route{}))};
  }
  const BoundedRoute found = find_good_route(table);
  return {table.stages_of(found.route.value_or(Route{})), found.bound / ticks_per_s};
}

bool fits_with(const Problem& problem, double more_bytes) {
  const StageTable table(problem, more_bytes);
  if (exact_search_size(table) > largest_exact_search) {
    return finds_fitting_route(table);
  }
  return has_route(table, table.moves_within(any_time));
}

}  // namespace shardprof

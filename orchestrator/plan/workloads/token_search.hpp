// Finds the stages for generation, and the number of groups in which the users go round.
#pragma once

#include "orchestrator/plan/scenario.hpp"
#include "orchestrator/plan/workloads/serving.hpp"

namespace shardprof {

struct Grouped {
  Plan plan;
  int groups = 1;
};

Generation with_users(Generation generation, int users);

/// Returns the problem with the least memory that the users can need, which is in the most groups.
Problem with_smallest_groups(const Problem& problem, const Generation& generation);

bool is_within(const Problem& problem, const Generation& generation, const Limits& limits,
               int groups, const Stages& stages);

/// Its stages are empty unless a plan fits and keeps within the limits.
Grouped plan_tokens(const Problem& problem, const Generation& generation, Objective objective,
                    const Limits& limits);

/// Returns the most users, up to `most`, for whom a plan keeps within the limits. It may be 0.
int most_users(const Problem& problem, const Generation& generation, const Limits& limits,
               int most);

/// Says which shorter context, fewer users or more memory would fit, where `asked` does not.
std::string describe_what_fits(const Generation& asked, int hosts, double lacking_bytes,
                               const Fits& fits);
/// Says how many `users` the limits allow. If they allow none, it asks for one user's least times.
std::string describe_limits(const Generation& asked, int users,
                            const std::function<TokenCost()>& least);

/// Says what would fit. It is empty if memory is not what is lacking.
std::string explain_memory(const Problem& problem, const Generation& asked);
/// Says what the limits allow, given the `most_users`.
std::string explain_limits(const Problem& problem, const Generation& asked, int users);

}  // namespace shardprof

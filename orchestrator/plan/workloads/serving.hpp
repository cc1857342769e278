// What a pipeline takes to serve conversations.
//
// All users send their prompts at once, and those go through one by one. Then the users go round
// in groups, each a batch. A group's next token can start only when its last has come back.
// The token's id returns over the link from the last stage to the first. A stage needs memory for
// its caches, and for the larger of a prompt's pass and a group's token at the full context.
#pragma once

#include "orchestrator/plan/search/timing_search.hpp"

namespace shardprof {

/// Returns how many users each of so many groups has, the largest first.
std::vector<int> group_sizes(int users, int groups);

class Serving {
 public:
  /// `problem` must have its layers' curves. What it has been set to before does not matter.
  Serving(const Problem& problem, const Generation& generation, int groups);

  /// A token of the largest group, with all the memory that a stage needs for anything.
  const Problem& step() const { return step_; }
  const Problem& prefill() const { return prefill_; }
  std::vector<int> group_sizes() const { return shardprof::group_sizes(users_, groups_); }

  // These are valid while this object is.
  /// From one of a user's tokens to the next.
  Timing time_per_token() const;
  /// How long one more prompt holds up the pipeline.
  Timing time_per_prompt() const;
  /// Until the last of the users has a first token.
  Timing time_to_first_token() const;

 private:
  int users_;
  int groups_;
  Problem step_;
  Problem smaller_;  // for groups with one user fewer, if there are such
  Problem prefill_;
};

// These give those times from a pass's latency and the longest round of a stage or link.
inline double token_time(double latency, double round) { return std::max(latency, round); }
inline double first_token_time(int users, double latency, double round) {
  return latency + (users > 1 ? (users - 1) * round : 0);
}

/// Returns how many stages work at once on average, as the prompts fill the pipeline and leave it.
double prompts_at_once(const Problem& problem, int users);

/// Gives `pass` the cache, and the room that a prompt needs. Unless `batch` is 0, it also gets room
/// for a token of so many users at the full context.
void make_room(Problem& pass, const Problem& prefill, const Generation& generation, int batch);

/// Sets the problem's times to those of a lone pass of one workload. `span` is as for `Curves::at`.
void set_pass(Problem& problem, const Workload& workload, int span = 1);
Problem problem_at(Problem problem, const Workload& workload, int span = 1);

/// Twice the stages, so that every link can carry a group while every stage computes one.
int most_groups(const Generation& generation, std::size_t stages);

/// For stages that are given: the quickest of those that fit, if any do.
int best_groups(const Problem& problem, const Generation& generation, const Stages& stages);

/// With the prompt and the answer shortened, if they would not fit in that.
Generation with_context(Generation generation, int context);

struct TokenCost {
  double ttft_s = 0;
  double tpot_s = 0;
  double tokens_per_s = 0;  // while all the users are being answered

  /// Until all the users have their whole answers.
  double answer_s(const Generation& generation) const {
    return ttft_s + (generation.gen > 1 ? (generation.gen - 1) * tpot_s : 0);
  }
  // What can be kept up if each user sends a new prompt after each answer:
  double requests_per_s(const Generation& generation) const {
    return generation.users / answer_s(generation);
  }
  double sustained_tokens_per_s(const Generation& generation) const {
    return generation.gen * requests_per_s(generation);
  }
};

/// Returns the cost of a token of the largest group, with all the memory that the stages need.
PipelineCost serving_cost(const Problem& problem, const Generation& generation, int groups,
                          const Stages& stages);

/// Returns the time per token of a user who is alone.
double lone_token_s(const Problem& problem, const Generation& generation, const Stages& stages);

TokenCost token_cost(const Problem& problem, const Generation& generation, int groups,
                     const Stages& stages);

/// The users at their last token, when each one's context is full.
Generation at_full_context(const Generation& generation);

/// How many prompts of other users arrive, on average, from one of a user's tokens to the next.
double prompts_per_token(const Generation& generation);

/// The time per token that a limit is on: at the full context, and with those prompts in between.
double loaded_tpot_s(const Problem& problem, const Generation& generation, int groups,
                     const Stages& stages);

using Fits = std::function<bool(const Generation&)>;

/// Returns the longest context that `fits`. It is empty if nothing limits it.
std::optional<int> longest_context(const Generation& generation, const Fits& fits);

/// The tokens, over all users, whose cache the fullest stage has room for. It may be infinite.
double cache_capacity(const PipelineCost& cost, const Generation& generation);

}  // namespace shardprof

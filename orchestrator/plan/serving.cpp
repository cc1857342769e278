#include "orchestrator/plan/serving.hpp"

#include <bit>

#include "orchestrator/results/corrections.hpp"

namespace shardprof {
namespace {

/// Each user gets back one id.
constexpr double id_bytes = sizeof(std::int64_t);

/// Gives `step` the cache, and the room that a prompt or a token at the full context needs.
void add_memory(Problem& step, const Problem& prefill, const Generation& generation, int batch) {
  const Workload fullest = Workload::decode(batch, generation.context);
  step.slot_bytes = step.cut_bytes;
  for (std::size_t cut = 0; cut < step.slot_bytes.size(); ++cut) {
    step.slot_bytes[cut] = std::max(step.cut_bytes[cut], prefill.cut_bytes[cut]);
  }
  for (std::size_t type = 0; type < step.types.size(); ++type) {
    std::vector<LayerCost>& layers = step.types[type].capacity.layers;
    for (std::size_t i = 0; i < layers.size(); ++i) {
      LayerCost& layer = layers[i];
      layer.cache_bytes = layer.curves.cache_bytes(generation.users, generation.context);
      layer.peak_bytes = std::max(layer.curves.at(fullest).peak_bytes,
                                  prefill.types[type].capacity.layers[i].peak_bytes);
      layer.input_bytes = step.is_relayed ? 0 : step.slot_bytes[i];  // it is in the peak
      if (layer.gap_bytes > 0) layer.gap_bytes = layer.input_bytes;
    }
  }
}

}  // namespace

Problem problem_at(Problem problem, const Workload& workload, int span) {
  problem.most_at_once = 1;
  for (std::size_t cut = 0; cut < problem.cut_bytes.size(); ++cut) {
    problem.cut_bytes[cut] =
        problem.token_bytes[cut] * static_cast<double>(workload.batch * workload.tokens);
  }
  // A relay gets all the logits back, and picks the token itself.
  problem.return_bytes = (problem.is_relayed ? problem.token_bytes.back() : id_bytes) *
                         static_cast<double>(workload.batch);
  for (HostType& type : problem.types) {
    for (LayerCost& layer : type.capacity.layers) {
      const PassCost cost = layer.curves.at(workload, span);
      if (layer.noise_s && layer.time_s > 0) *layer.noise_s *= cost.time_s / layer.time_s;
      layer.time_s = cost.time_s;
      layer.copy_in_s = cost.copy_in_s;
      layer.copy_out_s = cost.copy_out_s;
      layer.queued = cost.queued;
      layer.peak_bytes = cost.peak_bytes;
      layer.sharing = sharing_at(layer.factors, workload);
      layer.errors = errors_at(layer.factors, workload);
      if (workload.kind == Workload::Kind::prefill) layer.swings = layer.prefill_swings;
    }
    for (auto& [range, cost] : type.capacity.ranges) {
      cost.time_s = cost.curves.at(workload, span).time_s;
      if (workload.kind == Workload::Kind::prefill) cost.swings = cost.prefill_swings;
    }
  }
  return problem;
}

Serving::Serving(const Problem& problem, const Generation& generation, int groups)
    : users_(generation.users),
      groups_(groups),
      step_(problem_at(problem,
                       Workload::decode(group_sizes().front(), generation.typical_context()),
                       generation.gen)),
      prefill_(problem_at(problem, Workload::prefill(generation.prompt))) {
  if (users_ % groups_ != 0) {
    smaller_ = problem_at(problem, Workload::decode(users_ / groups_, generation.typical_context()),
                          generation.gen);
  }
  step_.most_at_once = smaller_.most_at_once = groups_;
  // The mean over a stage's passes, as the prompts fill the pipeline and leave it.
  const double fewer = std::min(users_, problem.usable_hosts());
  const double more = std::max(users_, problem.usable_hosts());
  prefill_.most_at_once = fewer - (fewer * fewer - 1) / (3 * more);
  add_memory(step_, prefill_, generation, group_sizes().front());
}

std::vector<int> Serving::group_sizes() const {
  std::vector<int> sizes(groups_, users_ / groups_);
  for (int group = 0; group < users_ % groups_; ++group) ++sizes[group];
  return sizes;
}

Timing Serving::time_per_token() const {
  const int larger = users_ % groups_;
  Timing timing{{{&step_, larger > 0 ? larger : groups_}},
                [](double latency, double round) { return std::max(latency, round); }};
  if (larger > 0) timing.passes.emplace_back(&smaller_, groups_ - larger);
  return timing;
}

Timing Serving::time_per_prompt() const {
  return prefill_.is_relayed ? latency_of(prefill_) : bottleneck_of(prefill_);
}

Timing Serving::time_to_first_token() const {
  if (prefill_.is_relayed) {
    return {{{&prefill_, 1}},
            [users = users_](double latency, double /*round*/) { return users * latency; }};
  }
  return {{{&prefill_, 1}}, [others = users_ - 1](double latency, double round) {
            return latency + (others > 0 ? others * round : 0);
          }};
}

int most_groups(const Problem& problem, const Generation& generation, std::size_t stages) {
  if (problem.is_relayed) return 1;
  return static_cast<int>(std::min<std::size_t>(generation.users, 2 * stages));
}

int best_groups(const Problem& problem, const Generation& generation, const Stages& stages) {
  std::tuple<bool, double, int> best{true, unlimited, 1};
  for (int groups = 1; groups <= most_groups(problem, generation, stages.size()); ++groups) {
    const Serving serving(problem, generation, groups);
    best = std::min(best, {!cost_of(serving.step(), stages).fits,
                           serving.time_per_token().seconds(stages), groups});
  }
  return std::get<2>(best);
}

Generation with_context(Generation generation, int context) {
  generation.context = context;
  generation.prompt = std::min(generation.prompt, context - 1);
  generation.gen = std::min(generation.gen, context - generation.prompt);
  return generation;
}

int largest_where(int least, int most, const std::function<bool(int)>& passes) {
  if (least > most || !passes(least)) return 0;
  // Doubling first, since the answer is usually far below the limit.
  for (bool is_bounded = false; least < most;) {
    const int next = is_bounded ? least + (most - least + 1) / 2 : std::min(2 * least, most);
    if (passes(next)) {
      least = next;
    } else {
      most = next - 1;
      is_bounded = true;
    }
  }
  return least;
}

int longest_where(int most, const std::function<bool(int)>& passes) {
  for (int length = most, above = most + 1; length >= 2;) {
    if (passes(length)) return largest_where(length, above - 1, passes);
    above =
        std::exchange(length, static_cast<int>(std::bit_floor(static_cast<unsigned>(length - 1))));
  }
  return 0;
}

TokenCost token_cost(const Problem& problem, const Generation& generation, int groups,
                     const Stages& stages) {
  const Serving serving(problem, generation, groups);
  const double tpot_s = serving.time_per_token().seconds(stages);
  return {serving.time_to_first_token().seconds(stages), tpot_s, generation.users / tpot_s};
}

Generation at_full_context(const Generation& generation) {
  return {generation.context - 1, 1, generation.context, generation.users};
}

double prompts_per_token(const Generation& generation) {
  return (generation.users - 1.0) / std::max(generation.gen - 1, 1);
}

double loaded_tpot_s(const Problem& problem, const Generation& generation, int groups,
                     const Stages& stages) {
  const double token_s =
      Serving(problem, at_full_context(generation), groups).time_per_token().seconds(stages);
  if (generation.users == 1) return token_s;
  return token_s + prompts_per_token(generation) *
                       Serving(problem, generation, groups).time_per_prompt().seconds(stages);
}

std::optional<int> longest_context(const Problem& problem, const Generation& generation, int groups,
                                   const Stages& stages) {
  const auto most = static_cast<int>(tokens_kept(limits::tokens, generation.positions));
  const int longest = longest_where(most, [&](int context) {
    return cost_of(Serving(problem, with_context(generation, context), groups).step(), stages).fits;
  });
  return longest == limits::tokens ? std::nullopt : std::optional(longest);
}

double cache_capacity(const Problem& step, const Generation& generation, const Stages& stages) {
  double least = unlimited;
  for (const StageCost& stage : cost_of(step, stages).stages) {
    if (stage.cache_bytes == 0) continue;
    const double token_bytes = stage.cache_bytes / generation.users / generation.context;
    least = std::min(
        least, std::floor(std::max(stage.headroom_bytes + stage.cache_bytes, 0.0) / token_bytes));
  }
  return least;
}

}  // namespace shardprof

#include "orchestrator/plan/workloads/serving.hpp"

#include "orchestrator/results/corrections.hpp"

namespace shardprof {
namespace {

/// Each user gets back one id.
constexpr double id_bytes = sizeof(std::int64_t);

}  // namespace

void make_room(Problem& pass, const Problem& prefill, const Generation& generation, int batch) {
  const Workload fullest = Workload::decode(batch, generation.context);
  pass.slot_bytes = pass.cut_bytes;
  for (std::size_t cut = 0; cut < pass.slot_bytes.size(); ++cut) {
    pass.slot_bytes[cut] = std::max(pass.cut_bytes[cut], prefill.cut_bytes[cut]);
  }
  for (std::size_t type = 0; type < pass.types.size(); ++type) {
    std::vector<LayerCost>& layers = pass.types[type].capacity.layers;
    for (std::size_t i = 0; i < layers.size(); ++i) {
      LayerCost& layer = layers[i];
      layer.cache_bytes =
          layer.curves.cache_bytes(generation.users, generation.context, generation.prompt);
      layer.peak_bytes = std::max(batch > 0 ? layer.curves.at(fullest).peak_bytes : 0,
                                  prefill.types[type].capacity.layers[i].peak_bytes);
      // A compute buffer has room for the input too.
      layer.input_bytes = layer.curves.buffer_bytes.empty()
                              ? pass.slot_bytes[i + pass.types[type].capacity.skipped]
                              : 0;
      if (layer.gap_bytes > 0) layer.gap_bytes = layer.input_bytes;
    }
  }
}

void set_pass(Problem& problem, const Workload& workload, int span) {
  problem.most_at_once = 1;
  for (std::size_t cut = 0; cut < problem.cut_bytes.size(); ++cut) {
    problem.cut_bytes[cut] =
        problem.token_bytes[cut] * static_cast<double>(workload.batch * workload.tokens);
    if (workload.kind == Workload::Kind::prefill && cut < problem.prompt_bytes.size()) {
      problem.cut_bytes[cut] =
          std::max(problem.cut_bytes[cut] + problem.prompt_bytes[cut], problem.token_bytes[cut]);
    }
  }
  problem.return_bytes = id_bytes * static_cast<double>(workload.batch);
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
      if (workload.kind == Workload::Kind::prefill) layer.variation = layer.prefill_variation;
    }
    for (auto& [range, cost] : type.capacity.ranges) {
      cost.time_s = cost.curves.at(workload, span).time_s;
      if (workload.kind == Workload::Kind::prefill) cost.variation = cost.prefill_variation;
    }
  }
}

Problem problem_at(Problem problem, const Workload& workload, int span) {
  set_pass(problem, workload, span);
  return problem;
}

double prompts_at_once(const Problem& problem, int users) {
  const double fewer = std::min(users, problem.usable_hosts());
  const double more = std::max(users, problem.usable_hosts());
  return fewer - (fewer * fewer - 1) / (3 * more);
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
  prefill_.most_at_once = prompts_at_once(problem, users_);
  make_room(step_, prefill_, generation, group_sizes().front());
}

std::vector<int> group_sizes(int users, int groups) {
  std::vector<int> sizes(groups, users / groups);
  for (int group = 0; group < users % groups; ++group) ++sizes[group];
  return sizes;
}

Timing Serving::time_per_token() const {
  const int larger = users_ % groups_;
  Timing timing{{{&step_, larger > 0 ? larger : groups_}}, token_time};
  if (larger > 0) timing.passes.emplace_back(&smaller_, groups_ - larger);
  return timing;
}

Timing Serving::time_per_prompt() const { return bottleneck_of(prefill_); }

Timing Serving::time_to_first_token() const {
  return {{{&prefill_, 1}}, std::bind_front(first_token_time, users_)};
}

int most_groups(const Generation& generation, std::size_t stages) {
  return static_cast<int>(std::min<std::size_t>(generation.users, 2 * stages));
}

int best_groups(const Problem& problem, const Generation& generation, const Stages& stages) {
  const Problem own = narrowed_to(problem, stages);
  std::tuple<bool, double, int> best{true, unlimited, 1};
  for (int groups = 1; groups <= most_groups(generation, stages.size()); ++groups) {
    const Serving serving(own, generation, groups);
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

PipelineCost serving_cost(const Problem& problem, const Generation& generation, int groups,
                          const Stages& stages) {
  return cost_of(Serving(narrowed_to(problem, stages), generation, groups).step(), stages);
}

double lone_token_s(const Problem& problem, const Generation& generation, const Stages& stages) {
  const Workload token = Workload::decode(1, generation.typical_context());
  return cost_of(problem_at(narrowed_to(problem, stages), token, generation.gen), stages).latency_s;
}

TokenCost token_cost(const Problem& problem, const Generation& generation, int groups,
                     const Stages& stages) {
  const Serving serving(narrowed_to(problem, stages), generation, groups);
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
  const Problem own = narrowed_to(problem, stages);
  const double token_s =
      Serving(own, at_full_context(generation), groups).time_per_token().seconds(stages);
  if (generation.users == 1) return token_s;
  return token_s + prompts_per_token(generation) *
                       Serving(own, generation, groups).time_per_prompt().seconds(stages);
}

std::optional<int> longest_context(const Generation& generation, const Fits& fits) {
  const auto most = static_cast<int>(tokens_kept(limits::tokens, generation.positions));
  const int longest =
      longest_where(most, [&](int context) { return fits(with_context(generation, context)); });
  return longest == limits::tokens ? std::nullopt : std::optional(longest);
}

double cache_capacity(const PipelineCost& cost, const Generation& generation) {
  double least = unlimited;
  for (const StageCost& stage : cost.stages) {
    if (stage.cache_bytes == 0) continue;
    const double token_bytes = stage.cache_bytes / generation.users / generation.context;
    least = std::min(
        least, std::floor(std::max(stage.headroom_bytes + stage.cache_bytes, 0.0) / token_bytes));
  }
  return least;
}

}  // namespace shardprof

#include "orchestrator/plan/workloads/llama_choice.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/workloads/token_search.hpp"

namespace shardprof {
namespace {

Workload typical_token(const Generation& generation) {
  return Workload::decode(generation.users, generation.typical_context());
}

/// Returns the threads with which the host takes least time for so many prompts and tokens. The
/// profile's stay unless others gain more than a trial's noise could explain.
int best_threads(const llama::Host& host, const Generation& generation, double prompts,
                 double tokens) {
  constexpr double least_gain = 0.03;
  double prompts_s = 0;
  double tokens_s = 0;
  for (const llama::LayerCurves& layer : host.layers.rbegin()->second) {
    prompts_s += prompts * layer.whole.at(Workload::prefill(generation.prompt)).time_s;
    tokens_s += tokens * layer.whole.at(typical_token(generation)).time_s;
  }
  std::pair best{(prompts_s + tokens_s) * (1 - least_gain), host.threads};
  for (const Alternative& one : host.alternatives) {
    const double seconds = prompts_s * host.factor_with_threads("prefill", one.threads) +
                           tokens_s * host.factor_with_threads("decode", one.threads);
    if (one.threads > 0 && seconds < best.first) best = {seconds, one.threads};
  }
  return best.second;
}

std::shared_ptr<llama::Cluster> checked_cluster(const Scenario& scenario,
                                                const std::vector<llama::Reach>& reaches,
                                                const PlanRequest& request,
                                                const Generation& asked) {
  auto cluster = std::make_shared<llama::Cluster>(scenario, reaches);
  if (request.flash_attention && !cluster->has_attention(*request.flash_attention)) {
    throw UsageError(
        fmt::format("a profile lacks flash attention {0}; profile with --flash-attn {0}",
                    *request.flash_attention ? "on" : "off"));
  }
  if (cluster->hosts[0].layers.empty()) {
    throw Error(
        "some profiles have flash attention only on, and others only off, but llama.cpp has one "
        "setting for all; profile them alike");
  }
  if (request.micro_batch && !is_micro_batch_known(*cluster, *request.micro_batch, asked.prompt)) {
    throw UsageError(fmt::format(
        "a profile does not show what a prompt takes in micro-batches of {0}; profile with "
        "--ubatch-size {0}",
        *request.micro_batch));
  }
  return cluster;
}

}  // namespace

LlamaChooser::LlamaChooser(const Scenario& scenario, const std::vector<llama::Reach>& reaches,
                           const PlanRequest& request, const Generation& asked)
    : cluster_(checked_cluster(scenario, reaches, request, asked)),
      request_(request),
      dry_runs_(cluster_,
                request.model_file.value_or(scenario.profiles[0].settings.model_path.text()),
                request.asks_llama_cpp ? "" : "--no-dry-run was given") {
  for (const llama::Host& host : cluster_->hosts)
    server_threads_.push_back(best_threads(host, asked, asked.users, asked.gen - 1));
  for (std::size_t host = 1; host < cluster_->hosts.size(); ++host) {
    if (const auto bytes = dry_runs_.free_bytes_of(host)) cluster_->note_free_memory(host, *bytes);
  }
}

// Costs

llama::RelayTimes LlamaChooser::prompt_times(const llama::Placement& placement,
                                             const Generation& generation, Period period) const {
  return llama::Pass(*cluster_, placement.settings, server_threads_,
                     Workload::prefill(generation.prompt))
      .through(placement, period);
}

llama::RelayTimes LlamaChooser::token_times(const llama::Placement& placement,
                                            const Generation& generation, Period period) const {
  return llama::Pass(*cluster_, placement.settings, server_threads_, typical_token(generation),
                     generation.gen)
      .through(placement, period);
}

TokenCost LlamaChooser::cost_of(const llama::Placement& placement,
                                const Generation& generation) const {
  const double tpot_s = token_times(placement, generation).total_s;
  return {generation.users * prompt_times(placement, generation).total_s, tpot_s,
          generation.users / tpot_s};
}

/// This is the mean of the first answer and of the one that fills the context.
double LlamaChooser::mean_answer_s(const llama::Placement& placement,
                                   const Generation& generation) const {
  Generation last = generation;
  last.prompt = generation.context - generation.gen;
  TokenCost cost = cost_of(placement, generation);
  cost.tpot_s = (cost.tpot_s + token_times(placement, last).total_s) / 2;
  return cost.answer_s(generation);
}

/// Placements with different attention are compared by this. The context counts only if it is the
/// user's own choice.
double LlamaChooser::compared_s(const llama::Judged& judged, const Generation& generation) const {
  return generation.is_context_given ? mean_answer_s(judged.placement, generation) : judged.seconds;
}

llama::Memories LlamaChooser::memories_of(const LlamaPlan& plan,
                                          const Generation& generation) const {
  llama::Memories memories =
      llama::MemoryModel(*cluster_, plan.placement.settings, generation).estimate(plan.placement);
  plan.corrections.apply(*cluster_, plan.placement, memories);
  return memories;
}

llama::Judged LlamaChooser::judge(const LlamaPlan& plan, const Generation& generation) const {
  return llama::judge(*cluster_, question_for(generation, plan.corrections, request_.limits),
                      plan.placement);
}

// What may be chosen

std::vector<bool> LlamaChooser::attentions() const {
  std::vector<bool> all;
  for (const bool flash_attention : {true, false}) {
    if (cluster_->has_attention(flash_attention) &&
        request_.flash_attention.value_or(flash_attention) == flash_attention)
      all.push_back(flash_attention);
  }
  return all;
}

llama::RunSettings LlamaChooser::default_settings(bool flash_attention) const {
  const int threads = cluster_->hosts[0].threads;
  return {flash_attention, request_.micro_batch.value_or(cluster_->settings.micro_batch), true,
          threads, threads};
}

std::vector<llama::RunSettings> LlamaChooser::settings_for(bool flash_attention,
                                                           const Generation& generation) const {
  llama::RunSettings first = default_settings(flash_attention);
  const llama::Host& main = cluster_->hosts[0];
  // llama.cpp runs any batch of several tokens with the threads for prompts.
  const bool is_alone = generation.users == 1;
  first.prompt_threads =
      best_threads(main, generation, generation.users, is_alone ? 0 : generation.gen - 1);
  first.threads = is_alone ? best_threads(main, generation, 0, 1) : first.prompt_threads;
  std::vector<llama::RunSettings> all{first};
  // A profile of short prompts does not show what another micro-batch would cost a long one.
  const auto has_compared = [](const llama::Host& host) {
    return std::ranges::any_of(host.alternatives, &Alternative::micro_batch);
  };
  if (!request_.micro_batch && std::ranges::all_of(cluster_->hosts, has_compared)) {
    for (int size = llama_batch_tokens; size >= llama_least_micro_batch; size /= 2) {
      const bool may_gain =
          size > first.micro_batch ? size / 2 < generation.prompt : size >= generation.users;
      if (size != first.micro_batch && may_gain &&
          is_micro_batch_known(*cluster_, size, generation.prompt))
        all.emplace_back(first).micro_batch = size;
    }
  }
  const auto is_lent = [](const llama::Host& host) { return host.is_lent && host.is_tried; };
  if (std::ranges::none_of(cluster_->hosts, is_lent)) return all;
  for (const llama::RunSettings& one : std::vector(all)) all.emplace_back(one).lends = false;
  return all;
}

llama::Question LlamaChooser::question_for(const Generation& generation,
                                           const llama::Corrections& corrections,
                                           const Limits& limits) const {
  const bool counts_prompts = request_.objective != Objective::latency || generation.gen == 1;
  const double users = generation.users;
  llama::Question question{
      generation,
      {{Workload::prefill(generation.prompt), 1, counts_prompts ? users : 0},
       {typical_token(generation), generation.gen, generation.gen - 1.0}},
      [=](const std::vector<double>& times_s) {
        const auto share = [](double seconds, const std::optional<double>& most_s) {
          return most_s ? seconds / std::max(*most_s, 1e-12) : 0;
        };
        const double loaded_s = times_s.back() + prompts_per_token(generation) * times_s[0];
        return std::max({share(users * times_s[0], limits.ttft_s), share(loaded_s, limits.tpot_s),
                         1.0}) -
               1;
      },
      server_threads_,
      corrections};
  if (limits.tpot_s) question.passes.push_back({typical_token(at_full_context(generation))});
  return question;
}

// Searching

bool LlamaChooser::has_plan(const Generation& generation, const Limits& limits) const {
  const llama::Question question = question_for(generation, corrections_, limits);
  return std::ranges::any_of(attentions(), [&](bool flash_attention) {
    return has_placement(*cluster_, question, settings_for(flash_attention, generation));
  });
}

int LlamaChooser::most_users(const Generation& generation) const {
  return largest_where(1, llama_most_users, [&](int users) {
    return has_plan(with_users(generation, users), request_.limits);
  });
}

int LlamaChooser::longest_context(const Generation& generation) const {
  const auto fits = [&](int length) { return has_plan(with_context(generation, length), {}); };
  const auto most = static_cast<int>(tokens_kept(limits::tokens, generation.positions));
  return fits(most) ? most : longest_where(most, fits);
}

llama::Judged LlamaChooser::best_for(const llama::Question& question) const {
  std::vector<llama::Judged> all;
  for (const bool flash_attention : attentions())
    all.push_back(
        find_placement(*cluster_, question, settings_for(flash_attention, question.generation)));
  // Flash attention comes first, and stays unless the other kind is better in the long run too.
  const auto is_better = [&](const auto& seconds) {
    const auto rank = [&](const llama::Judged& one) {
      return std::tuple(one.lacking_bytes, one.excess, seconds(one));
    };
    return rank(all.back()) < rank(all.front());
  };
  const Generation& asked = question.generation;
  return is_better([&](const llama::Judged& one) { return compared_s(one, asked); }) &&
                 is_better(
                     [&](const llama::Judged& one) { return mean_answer_s(one.placement, asked); })
             ? all.back()
             : all.front();
}

Generation LlamaChooser::settled(Generation asked) const {
  if (request_.limits.are_on_tokens())
    return request_.generation.users ? asked : with_users(asked, std::max(most_users(asked), 1));
  if (asked.is_context_given) return asked;
  const int longest = longest_where(
      static_cast<int>(tokens_kept(llama_useful_context, asked.positions)), [&](int length) {
        return length <= asked.context || has_plan(with_context(asked, length), {});
      });
  asked.context = std::max(asked.context, longest);
  return asked;
}

Generation LlamaChooser::extended(const llama::Placement& placement,
                                  const Generation& generation) const {
  if (generation.is_context_given) return generation;
  const LlamaPlan plan{placement, corrections_};
  const auto most = static_cast<int>(std::min<std::int64_t>(generation.positions, limits::tokens));
  const int longest = longest_where(most, [&](int length) {
    const Generation longer = with_context(generation, length);
    return length <= generation.context ||
           (judge(plan, longer).is_allowed() &&
            memories_of(plan, longer)[0].bytes() <= request_.most_main_bytes);
  });
  return with_context(generation, std::max(longest, generation.context));
}

// The search goes by estimates of the buffers. Each dry run corrects those, and the search is
// repeated until it finds nothing new. If nothing has fitted by then, it keeps ever wider margins.
LlamaChooser::Found LlamaChooser::find_and_correct(const Generation& asked, const Stages& stages) {
  constexpr int most_rounds = 12;
  std::optional<Found> best;
  std::set<std::vector<std::string>> seen;
  bool has_overflowed = false;
  const auto has_fitted = [&] { return best && best->judged.lacking_bytes == 0; };
  for (int round = 0; round < (has_fitted() ? most_rounds : 3 * most_rounds); ++round) {
    const Generation searched = stages.empty() ? settled(asked) : asked;
    llama::Question question = question_for(searched, corrections_, request_.limits);
    question.stages = stages;
    Found found{best_for(question), searched, searched};
    const llama::Placement& placement = found.judged.placement;
    if (stages.empty()) found.extended = extended(placement, searched);
    if (!dry_runs_.obstacle_to(placement.stages).empty()) {
      if (!best || !best->judged.is_allowed() || found.judged.is_allowed()) best = std::move(found);
      break;
    }
    if (!seen.insert(flags_of(*cluster_, placement, found.extended)).second) break;
    const llama::Memories& memories = dry_runs_.memories_of(placement, found.extended);
    found.judged.lacking_bytes = lacking_bytes(*cluster_, placement, memories);
    has_overflowed = has_overflowed || found.judged.lacking_bytes > 0;
    corrections_.learn(
        *cluster_, placement,
        llama::MemoryModel(*cluster_, placement.settings, found.extended).estimate(placement),
        memories, has_overflowed);
    if (round >= most_rounds / 2 && !has_fitted())
      corrections_.widen_margins(*cluster_, placement, memories);
    const auto rank = [&](const Found& one) {
      return std::tuple(one.judged.lacking_bytes, one.judged.excess, -one.searched.users,
                        -one.searched.context, compared_s(one.judged, one.searched),
                        -one.extended.context);
    };
    if (!best || rank(found) < rank(*best)) best = std::move(found);
  }
  corrections_.drop_margins();
  return best.value();
}

LlamaPlan LlamaChooser::tried(const llama::Placement& placement, const Generation& generation) {
  LlamaPlan plan{placement, corrections_, dry_runs_.obstacle_to(placement.stages)};
  if (!plan.obstacle.empty()) return plan;
  plan.corrections.learn(
      *cluster_, placement,
      llama::MemoryModel(*cluster_, placement.settings, generation).estimate(placement),
      dry_runs_.memories_of(placement, generation), false);
  return plan;
}

void LlamaChooser::explain_failure(const Found& nearest) const {
  const Generation& asked = nearest.searched;
  if (nearest.judged.lacking_bytes == 0 || has_plan(asked, {})) {
    if (!request_.limits.are_on_tokens())
      throw Error("no plan fits: llama.cpp's dry runs take more memory than the hosts have");
    throw Error(describe_limits(asked, most_users(asked), [&] {
      const Generation alone = with_users(asked, 1);
      const auto least = [&](const Limits& unreachable) {
        return best_for(question_for(alone, corrections_, unreachable)).placement;
      };
      return TokenCost{prompt_times(least({.ttft_s = 0}), alone).total_s,
                       token_times(least({.tpot_s = 0}), at_full_context(alone)).total_s};
    }));
  }
  const llama::Placement& placement = nearest.judged.placement;
  const llama::Memories memories = memories_of({placement, corrections_}, asked);
  double lacking = 0;
  for (const Stage& stage : placement.stages) {
    const llama::Host& host = cluster_->hosts[stage.type];
    lacking =
        std::max(lacking, memories[stage.type].bytes() + host.runtime_bytes - host.memory_bytes);
  }
  // A dry run of the roomier plan would round each figure up.
  constexpr double rounding_bytes = 3 << 20;
  if (request_.asks_llama_cpp) lacking += rounding_bytes;
  throw Error("no plan fits: " +
              describe_what_fits(asked, cluster_->problem.usable_hosts(), rounded_up(lacking),
                                 [&](const Generation& one) { return has_plan(one, {}); }) +
              describe_reserves(cluster_->problem));
}

LlamaPlan LlamaChooser::search(Generation& generation) {
  const Found found = find_and_correct(generation, {});
  if (!found.judged.is_allowed()) explain_failure(found);
  generation = found.extended;
  return tried(found.judged.placement, generation);
}

LlamaPlan LlamaChooser::complete(const Stages& stages, const Generation& generation) {
  return tried(find_and_correct(generation, stages).judged.placement, generation);
}

LlamaPlan LlamaChooser::estimate(const Stages& stages, const LlamaPlan& like,
                                 const Generation& generation) const {
  llama::Question question = question_for(generation, like.corrections, request_.limits);
  question.stages = stages;
  return {find_placement(*cluster_, question, {like.placement.settings}).placement,
          like.corrections};
}

LlamaPlan LlamaChooser::read(const Stages& stages, const std::string& flags,
                             const Generation& generation) {
  return tried(read_flags(*cluster_, llama::Devices(*cluster_, stages), stages,
                          default_settings(attentions().front()), llama::words_of(flags)),
               generation);
}

// By default llama.cpp takes flash attention wherever it can. What the request fixes is for the
// plan alone.
LlamaBaseline LlamaChooser::baseline(const Generation& generation) {
  llama::RunSettings settings = default_settings(cluster_->has_attention(true));
  settings.micro_batch = cluster_->settings.micro_batch;
  const std::vector<std::size_t> hosts = default_hosts(*cluster_);
  if (const auto fitted =
          hosts.empty() ? std::nullopt : dry_runs_.fit(hosts, settings, generation)) {
    if (!fitted->placement) return {.flags = fitted->flags};
    return {tried(*fitted->placement, generation)};
  }
  return {tried(imitate_fit(*cluster_, settings, generation), generation), "", !hosts.empty()};
}

bool LlamaChooser::is_as_good(const LlamaBaseline& baseline, const LlamaPlan& plan,
                              const Generation& generation) const {
  constexpr double least_gain = 0.01;
  if (!baseline.plan) return false;
  const llama::Placement& own = baseline.plan->placement;
  if (own.settings.micro_batch != request_.micro_batch.value_or(own.settings.micro_batch) ||
      std::ranges::count(attentions(), own.settings.flash_attention) == 0)
    return false;
  const std::vector<int> cuts = cluster_->problem.cuts();
  const auto ends_well = [&](const Stage& stage) {
    return std::ranges::binary_search(cuts, stage.layers.last);
  };
  const llama::Judged judged = judge(*baseline.plan, generation);
  if (!judged.is_allowed() || !std::ranges::all_of(own.stages, ends_well)) return false;
  const llama::Judged ours = judge(plan, generation);
  const double ratio = own.settings.flash_attention == plan.placement.settings.flash_attention
                           ? ours.seconds / judged.seconds
                           : compared_s(ours, generation) / compared_s(judged, generation);
  return ratio > (baseline.is_imitated ? 1 + 1e-9 : 1 - least_gain);
}

}  // namespace shardprof

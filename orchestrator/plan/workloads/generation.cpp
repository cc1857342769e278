#include "orchestrator/plan/workloads/generation.hpp"

#include <fmt/format.h>

#include "orchestrator/model/tokens.hpp"
#include "orchestrator/plan/formats/consumers.hpp"
#include "orchestrator/plan/formats/server_command.hpp"
#include "orchestrator/plan/reserve.hpp"
#include "orchestrator/plan/search/ties.hpp"
#include "orchestrator/plan/workloads/served.hpp"

namespace shardprof {
namespace {

std::vector<std::string> beyond_profile(const Scenario& scenario, const Generation& asked,
                                        int context, int batch) {
  std::vector<std::string> warnings;
  for (std::size_t type = 0; type < scenario.profiles.size(); ++type) {
    const Results& profile = scenario.profiles[type];
    const auto warn = [&](const char* what, std::int64_t wanted, std::int64_t measured,
                          const std::string& flag, const char* unsure) {
      if (wanted <= measured) return;
      warnings.push_back(fmt::format(
          "a {} of {} is beyond the {} that {} has measured, so {} extrapolated; profile with {} "
          "{}",
          what, wanted, measured, fs::path(scenario.profile_files[type]).filename().string(),
          unsure, flag, wanted));
    };
    const Generation& measured = profile.generation.value();
    warn("prompt", asked.prompt, measured.prompt, "-p", "its time and memory are");
    const std::int64_t longest = longest_measured_context(profile, batch);
    warn("context", context, longest, batch > 1 ? fmt::format("--users {} -c", batch) : "-c",
         asked.prompt + asked.gen > longest ? "the time per token is"
                                            : "the peak of a pass, unlike the cache, is");
    warn("batch", batch, largest_measured_batch(profile), "--users", "the time per token is");
  }
  return warnings;
}

/// Whether the flags say how many users the plan is for, or give limits that decide it.
bool is_for_users(const PlanRequest& request) {
  return request.generation.users || request.limits.are_on_tokens();
}

/// Returns contexts up to that, each twice the one before.
std::set<int> doublings_to(int longest) {
  constexpr int count = 4;
  std::set<int> contexts;
  for (int halvings = 0; halvings < count; ++halvings)
    contexts.insert(std::max(longest >> halvings, 2));
  return contexts;
}

}  // namespace

std::string describe_throughput(const TokenCost& cost, const Generation& generation) {
  return fmt::format("{} ({}) with a new prompt after each answer, and {} between prompts",
                     token_rate_text(cost.sustained_tokens_per_s(generation)),
                     rate_text(cost.requests_per_s(generation), "requests"),
                     token_rate_text(cost.tokens_per_s));
}

// Choosing the plan

GenerationPipeline::GenerationPipeline(const PlanRequest& asked, Scenario hosts)
    : Pipeline(asked, std::move(hosts)),
      listed_(take_requests(request.traffic, scenario.profiles[0].generation.value(),
                            request.generation)),
      calibration_(take_calibration(request.traffic, scenario)),
      generation_(settle(request.generation, scenario.profiles[0].generation.value())) {
  generation_.users = (generation_.users - 1) / scenario.replicas + 1;
  if (request.traffic.any()) {
    if (scenario.is_of_stand_in())
      throw UsageError("requests cannot be simulated: the speed is " +
                       describe_stand_in(scenario.profiles[0]));
    if (request.objective) throw UsageError("with arriving requests, leave out --objective");
    std::swap(tail_limits_.ttft_s, request.limits.ttft_s);
    std::swap(tail_limits_.tpot_s, request.limits.tpot_s);
  }
  if (request.limits.latency_s) {
    throw UsageError(
        "--max-latency is for forward passes; for generation give --max-ttft or --max-tpot");
  }
  const bool is_server =
      request.traffic.any() || (counts_blocks(request.cuts_for) && !request.generation.users);
  const bool is_one_user = generation_.users == 1 && !request.limits.are_on_tokens() && !is_server;
  objective_ = request.objective.value_or(is_one_user ? Objective::latency : Objective::throughput);
}

std::unique_ptr<Pipeline> GenerationPipeline::copy() const {
  return std::make_unique<GenerationPipeline>(*this);
}

std::map<Capability, std::string> GenerationPipeline::obstacles() const {
  std::map<Capability, std::string> all = Pipeline::obstacles();
  all.erase(Capability::text);
  all.erase(Capability::run);
  all[Capability::inputs] = "--inputs is for a forward pass; give a prompt with --text";
  return all;
}

void GenerationPipeline::search() {
  const Limits& limits = request.limits;
  const bool chooses_users = limits.are_on_tokens() && !request.generation.users;
  const bool has_traffic = request.traffic.any();
  const bool is_server =
      (counts_blocks(scenario.consumer) || has_traffic) && objective_ == Objective::throughput;
  if (chooses_users) {
    generation_.users =
        std::max(most_users(scenario.problem, generation_, limits, limits::users), 1);
    if (generation_.users == limits::users)
      notes.emplace_back("the limits may allow more users, but no plan is for more than these");
  } else if (is_server && !request.generation.users && (generation_.users == 1 || has_traffic)) {
    generation_.users = usual_load();
  }
  Grouped found = search_or_explain();
  found = settle_ties(std::move(found), is_server);
  if (request.fills_stages || is_server) found = on_every_host(std::move(found));
  if (has_traffic || counts_blocks(scenario.consumer)) found = as_server_runs_it(std::move(found));
  plan = found.plan;
  complete(found.groups);
  const bool is_serial = objective_ == Objective::latency || takes_turns();
  note_choice(is_serial ? ": one user's token passes the stages in turn" : "");
}

Grouped GenerationPipeline::search_or_explain() {
  const Problem& problem = scenario.problem;
  const Limits& limits = request.limits;
  Grouped found = plan_tokens(problem, generation_, objective_, limits);
  if (found.plan.stages.empty() && limits.tpot_s && objective_ == Objective::latency) {
    objective_ = Objective::throughput;
    found = plan_tokens(problem, generation_, objective_, limits);
    notes.emplace_back(
        "the plan with the least latency is over --max-tpot, so this is for throughput");
  }
  if (!found.plan.stages.empty()) return found;
  if (const std::string memory = explain_memory(problem, generation_); !memory.empty())
    throw Error(describe_no_plan(found.plan) + memory + describe_reserves(problem));
  if (plan_tokens(problem, generation_, objective_, {}).plan.stages.empty())
    throw Error("no plan fits: the model needs several hosts, but their links have no bandwidth");
  throw Error(explain_limits(problem, generation_,
                             most_users(problem, generation_, limits, limits::users)));
}

Grouped GenerationPipeline::settle_ties(Grouped found, bool keeps_hosts) const {
  const Serving serving(scenario.problem, generation_, found.groups);
  std::optional<Problem> alone;
  if (objective_ == Objective::latency)
    alone = problem_at(scenario.problem, Workload::decode(1, generation_.typical_context()),
                       generation_.gen);
  const Timing objective = alone ? latency_of(*alone) : serving.time_per_token();
  Choice choice{serving.step(),
                {objective, serving.time_per_token(), serving.time_to_first_token()},
                [&](const Stages& stages) {
                  return is_within(scenario.problem, generation_, request.limits, found.groups,
                                   stages);
                }};
  if (!keeps_hosts)
    choice.search = [&](const Problem& fewer) { return find_quickest_plan(fewer, objective); };
  found.plan = shardprof::settle_ties(choice, found.plan);
  return found;
}

/// If `best` leaves hosts out, this returns the stages that share a token's work most equally. For
/// `verify` those include hosts that only slow it down.
Grouped GenerationPipeline::on_every_host(Grouped best) {
  if (std::ssize(best.plan.stages) == scenario.problem.usable_hosts()) return best;
  const Problem smallest = with_smallest_groups(scenario.problem, generation_);
  Stages stages = find_plan(smallest).stages;
  if (Stages even = split_evenly(smallest, best.plan.stages, std::nullopt);
      request.fills_stages && even.size() > stages.size() && cost_of(smallest, even).fits) {
    stages = std::move(even);
  }
  if (stages.size() <= best.plan.stages.size()) return best;
  const int groups = best_groups(scenario.problem, generation_, stages);
  if (!is_within(scenario.problem, generation_, request.limits, groups, stages)) return best;
  if (request.fills_stages) notes.push_back(describe_more_stages(stages, best.plan.stages));
  return {{stages}, groups};
}

bool GenerationPipeline::is_for_load() const {
  return request.traffic.any() || (counts_blocks(scenario.consumer) && !is_for_users(request));
}

/// The simulator has the last word, unless the user has said what the plan is for.
bool GenerationPipeline::is_ranked_by_load() const { return is_for_load() && !request.objective; }

Grouped GenerationPipeline::as_server_runs_it(Grouped found) const {
  const Problem& problem = scenario.problem;
  const int batch = group_sizes(generation_.users, found.groups).front();
  const std::vector<Stages> candidates =
      server_candidates(scenario, Serving(problem, generation_, found.groups).step(),
                        found.plan.stages, generation_, batch);
  if (candidates.empty()) {
    throw Error("no plan fits with as many stages on each host, as " +
                server_name(scenario.consumer) + " needs; give fewer --users or a shorter -c");
  }
  const Stages* best = &candidates.front();
  if (is_ranked_by_load() && candidates.size() > 1) {
    Merit most;
    for (const Stages& stages : candidates) {
      if (Merit own = merit_of(load_on(stages), asked_rate()); own.beats(most))
        std::tie(most, best) = std::pair(std::move(own), &stages);
    }
  }
  if (*best == found.plan.stages) return found;
  return {{*best}, best_groups(problem, generation_, *best)};
}

/// For a server whose load is not stated, this returns enough users to give every stage a batch of
/// the largest size that was measured, or as many as fit.
int GenerationPipeline::usual_load() const {
  const std::int64_t batch = largest_measured_batch(scenario);
  const auto most = static_cast<int>(
      std::min<std::int64_t>(batch * scenario.problem.usable_hosts(), limits::users));
  return std::max(
      largest_where(1, most,
                    [&](int users) {
                      return fits_with(
                          with_smallest_groups(scenario.problem, with_users(generation_, users)),
                          0);
                    }),
      1);
}

void GenerationPipeline::adopt(const Stages& stages) {
  plan = {stages};
  complete(best_groups(scenario.problem, generation_, stages));
}

void GenerationPipeline::restore(const yaml::Node& saved) {
  const yaml::Node* groups = saved.find("groups");
  if (groups == nullptr ||
      saved.at("users").as_int(1) != std::int64_t{generation_.users} * scenario.replicas)
    return;
  const int most = most_groups(generation_, limits::users);
  complete(static_cast<int>(groups->as_int(1, most)));
}

void GenerationPipeline::complete(int groups) {
  groups_ = groups;
  scenario.problem = Serving(scenario.problem, generation_, groups).step();
  scenario.batch_size = group_sizes(generation_.users, groups).front();
}

std::vector<std::string> GenerationPipeline::warnings() const {
  Generation longest = generation_;
  int batch = scenario.batch_size;
  if (request.traffic.any()) {
    const auto stages =
        static_cast<int>(scenario.profiles[0].under_llama_cpp() ? 1 : plan.stages.size());
    batch = (server_on(plan.stages, false).sequences - 1) / stages + 1;
    if (listed_) longest.prompt = std::ranges::max(listed_->requests, {}, &Request::prompt).prompt;
  }
  std::vector<std::string> all = beyond_profile(scenario, longest, needed_context(), batch);
  if (calibration_ && (calibration_->tensor_parallel != scenario.layout.degree ||
                       calibration_->stages != std::ssize(plan.stages))) {
    all.push_back(fmt::format(
        "the server was calibrated with {} of {}, so this plan's times are less sure",
        counted(calibration_->stages, "stage"), counted(calibration_->tensor_parallel, "rank")));
  }
  return all;
}

// As a server

Server GenerationPipeline::server_on(const Stages& stages, bool wants_times) const {
  // More users than that would make batches that the profile has not measured.
  const int measured = static_cast<int>(
      std::min<std::int64_t>(largest_measured_batch(scenario) * std::ssize(stages), limits::users));
  const int sequences =
      request.traffic.sequences.value_or(is_for_users(request) ? generation_.users : measured);
  const int groups = std::min(groups_, generation_.users);
  Server server =
      server_for(scenario, stages, serving_cost(scenario.problem, generation_, groups, stages),
                 generation_, listed_ ? listed_->longest : generation_.prompt + generation_.gen,
                 sequences, request.traffic.batch_tokens.value_or(usual_batch_tokens));
  if (wants_times)
    server.times = batch_times(scenario, stages, server.sequences, generation_.context);
  return server;
}

Load GenerationPipeline::load_on(const Stages& stages) const {
  const RequestList alike{.requests = {{0, generation_.prompt, generation_.gen}},
                          .longest = generation_.prompt + generation_.gen};
  Load load;
  load.server = server_on(stages, true);
  load.server.calibration = calibration_.value_or(Calibration());
  load.list = listed_ ? listed_ : std::make_shared<const RequestList>(alike);
  load.replicas = scenario.replicas;
  load.most_ttft_s = tail_limits_.ttft_s;
  load.most_tpot_s = tail_limits_.tpot_s;
  return load;
}

/// With limits, a file's own rate gives way to the highest that keeps within them.
std::optional<double> GenerationPipeline::asked_rate() const {
  const Traffic& traffic = request.traffic;
  if (traffic.rate || !listed_ || traffic.wants_highest || tail_limits_.are_on_tokens())
    return traffic.rate;
  return listed_->own_rate;
}

Merit GenerationPipeline::merit() const {
  if (objective_ == Objective::latency) {
    const double seconds = objective_s(plan.stages);
    return {1 / seconds, format_seconds(seconds) + " per token"};
  }
  if (is_for_load()) return merit_of(load(), asked_rate());
  const double rate =
      scenario.replicas * token_times(generation_).sustained_tokens_per_s(generation_);
  return {rate, token_rate_text(rate)};
}

void GenerationPipeline::check() const {
  if (!request.traffic.any()) return;
  const Load own = load();
  require_context(own.server);
  // A real server may keep up with more than is predicted.
  if (!request.will_run) check_rate(own, asked_rate());
}

double GenerationPipeline::capacity_of(const Stages& stages, const PipelineCost& cost) const {
  if (!counts_blocks(scenario.consumer)) return cache_capacity(cost, generation_);
  return static_cast<double>(server_on(stages, false).cache.reported_tokens);
}

SummaryLine GenerationPipeline::source_of_times() const {
  const bool is_llama = scenario.profiles[0].under_llama_cpp();
  if (calibration_) {
    return {"Times",
            "those of requests are calibrated against the server, and the stages' are as profiled",
            {{"times_of", calibration_->server}}};
  }
  const bool is_server = counts_blocks(scenario.consumer);
  return {!is_llama && (is_server || request.traffic.any()) ? "Times" : "",
          fmt::format("these are PyTorch's, and {} has other kernels; `verify --server URL "
                      "--calibrate FILE` measures its own",
                      is_server ? server_name(scenario.consumer) : "a server"),
          {{"times_of", is_llama ? llama_cpp_name : "pytorch"}}};
}

// Describing it

PipelineCost GenerationPipeline::token_stages(const Generation& generation) const {
  return serving_cost(scenario.problem, generation, groups_, plan.stages);
}

PipelineCost GenerationPipeline::prompt_stages() const {
  return cost_of(Serving(narrowed_to(scenario.problem, plan.stages), generation_, 1).prefill(),
                 plan.stages);
}

TokenCost GenerationPipeline::token_times(const Generation& generation) const {
  return token_cost(scenario.problem, generation, groups_, plan.stages);
}

double GenerationPipeline::loaded_token_s() const {
  return loaded_tpot_s(scenario.problem, generation_, groups_, plan.stages);
}

std::optional<int> GenerationPipeline::longest_context() const {
  return shardprof::longest_context(generation_,
                                    [&](const Generation& one) { return token_stages(one).fits; });
}

double GenerationPipeline::objective_s(const Stages& stages) const {
  return objective_ == Objective::latency
             ? lone_token_s(scenario.problem, generation_, stages)
             : token_cost(scenario.problem, generation_, groups_, stages).tpot_s;
}

/// This is how each server divides the blocks when it is told nothing.
Stages GenerationPipeline::even_stages() const {
  std::optional<std::size_t> spared;
  if (counts_blocks(scenario.consumer)) spared = scenario.consumer == "vllm" ? 1 : 0;
  return split_evenly(scenario.problem, plan.stages, spared);
}

EvenSplit GenerationPipeline::even_split() const {
  const Problem& problem = scenario.problem;
  const Stages stages = even_stages();
  const int groups = best_groups(problem, generation_, stages);
  return even_split_with(stages, serving_cost(problem, generation_, groups, stages),
                         token_cost(problem, generation_, groups, stages).tpot_s,
                         is_within(problem, generation_, request.limits, groups, stages));
}

EvenSplit GenerationPipeline::even_split_with(const Stages& stages, const PipelineCost& cost,
                                              double tpot_s, bool is_within_limits) const {
  const Problem& problem = scenario.problem;
  const double plan_s = token_times(generation_).tpot_s;
  EvenSplit even{stages,
                 {static_cast<int>(stages.size()), cost.fits, tpot_s,
                  plan_s > 0 ? tpot_s / plan_s - 1 : 0, std::nullopt, is_within_limits},
                 {{"bottleneck_s", cost.bottleneck_s()},
                  {"tpot_s", tpot_s},
                  {"kv_capacity_tokens", bytes_json(capacity_of(stages, cost))}}};
  double time_s = 0;
  double noise_s = 0;
  for (const Stage& stage : plan.stages) {
    for (int number = stage.layers.first; number <= stage.layers.last; ++number) {
      const LayerCost& layer = problem.types[stage.type].capacity.layer(number);
      if (!layer.noise_s) return even;
      time_s += layer.time_s;
      noise_s += *layer.noise_s;
    }
  }
  if (time_s > 0) even.gain.noise = noise_s / time_s;
  return even;
}

std::string GenerationPipeline::description() const {
  if (!request.traffic.any())
    return to_string(with_users(generation_, generation_.users * scenario.replicas));
  return fmt::format("context {}, up to {} at once{}", generation_.context,
                     counted(server_on(plan.stages, false).sequences, "request"),
                     scenario.replicas > 1 ? " in each replica" : "");
}

std::string GenerationPipeline::tables(const Style& style) const {
  const PipelineCost prefill = prompt_stages();
  if (request.traffic.any()) return stages_table(style, &prefill);
  return stages_table(style, &prefill) + "\n" + contexts_table(style);
}

/// Lists the time per token, and each stage's memory against its host's limit, by context.
std::string GenerationPipeline::contexts_table(const Style& style) const {
  const Problem& problem = scenario.problem;
  const Stages& stages = plan.stages;
  std::set<int> contexts =
      doublings_to(std::max(longest_context().value_or(0), generation_.context));
  contexts.insert(generation_.context);
  std::int64_t measured = limits::tokens;
  for (const Stage& stage : stages) {
    measured = std::min(
        measured, longest_measured_context(scenario.profiles[stage.type], scenario.batch_size));
  }

  std::vector<Table::Column> columns{{"context"}};
  std::vector<std::vector<std::string>> lines{{"per token"}};
  for (const Stage& stage : stages) lines.push_back({"memory of " + stage.host});
  for (const int context : contexts) {
    columns.push_back({(context > measured ? "~" : "") + std::to_string(context), Look::number});
    const Generation at_its_end = at_full_context(with_context(generation_, context));
    lines[0].push_back(format_seconds(token_times(at_its_end).tpot_s));
    const PipelineCost cost = token_stages(with_context(generation_, context));
    for (std::size_t i = 0; i < stages.size(); ++i)
      lines[i + 1].push_back(format_bytes(cost.stages[i].memory_bytes));
  }
  columns.push_back({"limit", Look::number, Table::unless_empty});
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const double limit = problem.types[stages[i].type].capacity.memory_bytes;
    lines[i + 1].push_back(limit == unlimited ? "" : format_bytes(limit));
  }
  if (scenario.is_of_stand_in()) lines.erase(lines.begin());
  Table table(columns);
  for (std::vector<std::string>& line : lines) table.add(std::move(line));
  return table.render(style) + (*contexts.rbegin() > measured ? beyond_note : "");
}

Json GenerationPipeline::stage_values(std::size_t stage, const StageCost& cost) const {
  Json values = Pipeline::stage_values(stage, cost);
  values["kv_cache_bytes"] = whole_bytes(cost.cache_bytes);
  return values;
}

SummaryLines GenerationPipeline::speed() const {
  SummaryLines all = users_speed();
  if (request.traffic.any()) {
    for (SummaryLine& line : all) line.title.clear();
    std::ranges::move(describe_load(load(), asked_rate()), std::back_inserter(all));
  }
  if (request.traffic.any() || counts_blocks(scenario.consumer)) {
    const Server server = server_on(plan.stages, false);
    all.push_back({.values = {{"max_sequences", server.sequences},
                              {"max_batch_tokens", server.batch_tokens}}});
  }
  if (scenario.replicas > 1) all.push_back(replicas_line(scenario, plan.stages));
  all.push_back(source_of_times());
  return all;
}

SummaryLines GenerationPipeline::users_speed() const {
  const TokenCost cost = token_times(generation_);
  const double loaded_s = loaded_token_s();
  const bool is_alone = generation_.users == 1;
  const bool has_load = !is_alone || generation_.context > generation_.prompt + generation_.gen;
  const Generation all = with_users(generation_, generation_.users * scenario.replicas);
  SummaryLine rates{"Throughput",
                    describe_throughput({cost.ttft_s, cost.tpot_s, all.users / cost.tpot_s}, all)};
  add_token_figures(rates.values, cost.ttft_s, cost.tpot_s, scenario.replicas);
  return {{"First token",
           format_seconds(cost.ttft_s) +
               (is_alone ? "" : ", for the last of the users if all start at once"),
           {{"objective", objective_ == Objective::latency ? "latency" : "throughput"},
            {"prompt", generation_.prompt},
            {"gen", generation_.gen},
            {"context", generation_.context},
            {"users", all.users}}},
          {"Per token",
           format_seconds(cost.tpot_s) +
               (is_alone ? "" : ", with the users in " + counted(groups_, "group")),
           {{"groups", groups_}}},
          interval_line(),
          {has_load ? "Under load" : "",
           fmt::format("{} per token at a context of {}{}", format_seconds(loaded_s),
                       generation_.context,
                       is_alone ? "" : ", with the other users' prompts in between"),
           {{"loaded_tpot_s", loaded_s}}},
          rates};
}

void GenerationPipeline::add_token_figures(Figures& figures, double ttft_s, double tpot_s,
                                           int replicas) const {
  const Generation all = with_users(generation_, generation_.users * replicas);
  const TokenCost cost{ttft_s, tpot_s, all.users / tpot_s};
  figures.update({{"ttft_s", ttft_s},
                  {"tpot_s", tpot_s},
                  {"samples_per_s", cost.tokens_per_s},
                  {"tokens_per_s", cost.tokens_per_s},
                  {"sustained_tokens_per_s", cost.sustained_tokens_per_s(all)},
                  {"requests_per_s", cost.requests_per_s(all)}});
}

/// It is empty for hosts with no limit on memory.
std::string GenerationPipeline::describe_capacity() const {
  const double tokens = capacity_of(plan.stages, cost({}));
  if (cache_capacity(cost({}), generation_) == unlimited) return "";
  const EvenSplit even = even_split();
  const Json& even_tokens = even.values.at("kv_capacity_tokens");
  const double even_capacity = even_tokens.is_null() ? unlimited : even_tokens.get<double>();
  return fmt::format("{} room for the cache of {:.0f} tokens over all users{}",
                     counts_blocks(scenario.consumer)
                         ? server_name(scenario.consumer) + " will have"
                         : "the fullest stage has",
                     tokens,
                     even_capacity == tokens
                         ? ""
                         : fmt::format("; with an even split over {}, for {:.0f}",
                                       counted(std::ssize(even.stages), "host"), even_capacity));
}

SummaryLines GenerationPipeline::room() const {
  SummaryLines all = Pipeline::room();
  const auto longest = longest_context();
  all.push_back(
      {longest ? "Context" : "",
       fmt::format("up to {} tokens for each user, with prompts of up to {}, limited by {}",
                   longest.value_or(0), generation_.prompt,
                   longest == generation_.positions ? "the model's positions" : "memory"),
       {{"max_context", longest ? Json(*longest) : Json()}}});
  const std::string capacity = describe_capacity();
  all.push_back({capacity.empty() ? "" : "Capacity",
                 capacity,
                 {{"kv_capacity_tokens", bytes_json(capacity_of(plan.stages, cost({})))}}});
  return all;
}

SummaryLines GenerationPipeline::gain() const {
  SummaryLines all = Pipeline::gain();
  const Json& even = all[0].values["even_split"];
  const bool is_slower = even["fits"] == true && even["gain"] < 0;
  if (!is_slower) return all;
  if (objective_ == Objective::latency) {
    if (generation_.users > 1) all[0].text += "; this plan is for a lone user's latency";
  } else if (is_ranked_by_load()) {
    all[0].text += fmt::format(
        "; that is between prompts, and with them this plan gives {}, against {}",
        merit_of(load(), asked_rate()).text, merit_of(load_on(even_stages()), asked_rate()).text);
  }
  return all;
}

Json GenerationPipeline::intervals(const Problem& problem) const {
  const Serving serving(narrowed_to(problem, plan.stages), generation_, groups_);
  const auto interval = [&](const Timing& timing) {
    return interval_json(interval_of(*timing.passes.at(0).first, plan.stages, [&](Period period) {
      return timing.seconds(plan.stages, period);
    }));
  };
  Json all = Pipeline::intervals(serving.step());
  all.update({{"ttft_interval_s", interval(serving.time_to_first_token())},
              {"tpot_interval_s", interval(serving.time_per_token())}});
  return all;
}

ConsumerPlan GenerationPipeline::for_consumer(const std::string& format) const {
  ConsumerPlan given = is_server_command(format)
                           ? server_commands(scenario, plan.stages, server_on(plan.stages, false),
                                             are_hosts_machines(request, scenario))
                           : Pipeline::for_consumer(format);
  if (const std::string capacity = describe_capacity();
      counts_blocks(scenario.consumer) && !capacity.empty())
    given.notes.insert(given.notes.begin(), capacity);
  return given;
}

Json GenerationPipeline::emitted_values() const {
  return {
      {"batch_size", generation_.users}, {"prompt", generation_.prompt}, {"gen", generation_.gen}};
}

// Running it

std::vector<Metric> GenerationPipeline::metrics() const {
  const Metric first{"ttft_s", "first token", format_seconds, "the first token",
                     "for the first token"};
  if (generation_.gen == 1) return {first};
  return {first,
          {"tpot_s", "per token", format_seconds, "the time per token", "per token"},
          {"sustained_tokens_per_s", "throughput", token_rate_text}};
}

std::vector<Metric> GenerationPipeline::stage_metrics(const Figures& /*predicted_stage*/) const {
  std::vector<Metric> all{
      {"prefill_s", "prefill"}, {"time_s", "decode"}, {"kv_cache_bytes", "cache", format_bytes}};
  if (generation_.gen == 1) all.erase(all.begin() + 1);
  return all;
}

void GenerationPipeline::take_prompt(const std::vector<std::int64_t>& ids) {
  request.generation.prompt = static_cast<int>(ids.size());
  if (request.is_context_saved) request.generation.context = request.generation.least_context();
  generation_ = settle(request.generation, scenario.profiles[0].generation.value());
  prompt_ = ids;
}

msg::Tokens GenerationPipeline::prompts(const Manifest& model) const {
  return prompt_.empty() ? made_up_prompts(model, generation_.users, generation_.prompt)
                         : msg::Tokens(generation_.users, prompt_);
}

Figures GenerationPipeline::predict(const Problem& as_run, Period period) const {
  const Stages& stages = plan.stages;
  const Serving serving(narrowed_to(as_run, stages), generation_, groups_);
  const PipelineCost cost = cost_of(serving.step(), stages, period);
  const std::vector<StageModel> prefills = models_of(serving.prefill(), stages, period);
  Figures figures = predicted_stages(serving.step(), cost);
  for (std::size_t i = 0; i < stages.size(); ++i) {
    Figures& own = figures["stages"][i];
    own.update({{"prefill_s", prefills[i].compute_s() - prefills[i].hand_over_s()},
                {"kv_cache_bytes", whole_bytes(cost.stages[i].cache_bytes)}});
  }
  add_token_figures(figures, serving.time_to_first_token().seconds(stages, period),
                    serving.time_per_token().seconds(stages, period));
  return figures;
}

RunUnit GenerationPipeline::unit(const Figures& predicted) const {
  constexpr double long_s = 20;
  const double seconds =
      TokenCost{predicted.at("ttft_s"), predicted.at("tpot_s")}.answer_s(generation_);
  // The first token comes once in each, so it takes three to have a median.
  return {.seconds = seconds, .least = seconds < long_s ? 3 : 1, .most = 20};
}

// Short conversations warm the stages up.
msg::Stream GenerationPipeline::stream(const Problem& /*as_run*/, const RunRound& round) const {
  return {.warmups = round.is_cold ? 1 : 0,
          .timed = round.timed,
          .generate = msg::Generate{round.prompts, generation_.gen, generation_.context,
                                    group_sizes(generation_.users, groups_)}};
}

Figures GenerationPipeline::measure(const Streams& rounds) const {
  Figures figures = measured_stages(rounds);
  for (std::size_t i = 0; i < plan.stages.size(); ++i) {
    figures["stages"][i].update(
        {{"prefill_s",
          median_of(rounds, i, [](const auto& one) { return one.generated.prefill_s; })},
         {"kv_cache_bytes", rounds.front()[i].cache_bytes}});
  }
  const double ttft_s =
      record_time(figures, "ttft_s",
                  all_samples(rounds, 0, [](const auto& one) { return one.generated.ttft_s; }));
  const double tpot_s =
      record_time(figures, "tpot_s",
                  all_samples(rounds, 0, [](const auto& one) { return one.generated.tpot_s; }));
  add_token_figures(figures, ttft_s, tpot_s);
  return figures;
}

SummaryLine GenerationPipeline::outcome(int timed, const Figures& /*measured*/,
                                        const Json& /*checked*/, const std::string& match) const {
  return {.text = fmt::format(
              "The conversations were timed in {}. Their tokens {} the unsplit chain's.\n",
              counted(timed, "run"), match),
          .values = {{"groups", groups_}}};
}

std::string GenerationPipeline::describe_mismatch() const {
  return "the stages' tokens do not match the unsplit chain's";
}

}  // namespace shardprof

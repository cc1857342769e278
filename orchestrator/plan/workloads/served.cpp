#include "orchestrator/plan/workloads/served.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/formats/consumers.hpp"
#include "orchestrator/plan/reserve.hpp"
#include "orchestrator/plan/workloads/serving.hpp"

namespace shardprof {
namespace {

void add_cache_parts(const Curves& curves, std::size_t stage, std::vector<CachePart>& parts) {
  const auto state_bytes = static_cast<std::int64_t>(curves.state_bytes);
  if (curves.kv_bytes_per_token > 0)
    parts.push_back(
        {stage, static_cast<std::int64_t>(curves.kv_bytes_per_token), curves.kv_window});
  if (state_bytes == 0) return;
  const std::int64_t window = curves.state_window;
  parts.push_back(window > 0
                      ? CachePart{stage, std::max<std::int64_t>(state_bytes / window, 1), window}
                      : CachePart{stage, 0, 0, state_bytes});
}

/// A server's attention takes no memory of its own, so its batches' peaks are linear in their
/// tokens.
double batch_peak_bytes(const Curves& curves, int prompt, int tokens, int sequences) {
  const auto peak_at = [&](int length) { return curves.at(Workload::prefill(length)).peak_bytes; };
  const int half = std::max(prompt / 2, 1);
  const double slope = half < prompt ? (peak_at(prompt) - peak_at(half)) / (prompt - half) : 0;
  const double prompts = peak_at(prompt) + std::max(slope, 0.0) * (tokens - prompt);
  // The head has logits for each sequence.
  const bool has_cache = curves.kv_bytes_per_token > 0 || curves.state_bytes > 0;
  return std::max(prompts, has_cache ? 0 : curves.at(Workload::decode(sequences, 2)).peak_bytes);
}

/// A server numbers its ranks host by host, and each of its hosts has as many.
Stages host_by_host(const Scenario& scenario, const Stages& stages) {
  std::vector<std::string> hosts;
  for (const Stage& stage : stages) {
    const std::string host = scenario.seat_of(stage.host).host;
    if (std::ranges::count(hosts, host) == 0) hosts.push_back(host);
  }
  if (hosts.size() == 1 || !counts_blocks(scenario.consumer)) return stages;
  Stages order;
  for (const std::string& host : hosts) {
    for (std::size_t type = 0; type < scenario.problem.types.size(); ++type) {
      for (const std::string& group : scenario.problem.types[type].hosts) {
        if (scenario.seat_of(group).host == host) order.push_back({type, group});
      }
    }
  }
  // The model may have fewer blocks, or --stages may allow fewer.
  const std::size_t most =
      std::min<std::size_t>(scenario.problem.cuts().size() - 1, scenario.problem.most_stages);
  const std::size_t each = order.size() / hosts.size();
  const std::size_t kept = std::min(each, std::max<std::size_t>(most / hosts.size(), 1));
  Stages all;
  for (std::size_t i = 0; i < order.size(); ++i) {
    if (i % each < kept) all.push_back(order[i]);
  }
  return all;
}

std::string percentiles_text(double median_s, double tail_s) {
  return fmt::format("{} at the median, and {} at the 99th percentile", format_seconds(median_s),
                     format_seconds(tail_s));
}

}  // namespace

int largest_measured_batch(const Results& profile) {
  std::int64_t largest = 1;
  for (const WorkloadPoint& point : profile.layer_row(1)->points)
    largest = std::max(largest, point.batch);
  return static_cast<int>(largest);
}

int largest_measured_batch(const Scenario& scenario) {
  int least = limits::users;
  for (const Results& profile : scenario.profiles)
    least = std::min(least, largest_measured_batch(profile));
  return least;
}

std::shared_ptr<const RequestList> take_requests(const Traffic& traffic, const Generation& profiled,
                                                 GenerationRequest& asked) {
  if (traffic.requests_file.empty()) return nullptr;
  auto list = std::make_shared<const RequestList>(read_requests(traffic.requests_file));
  const auto positions = static_cast<int>(tokens_kept(limits::tokens, profiled.positions));
  if (list->longest > asked.context.value_or(positions)) {
    throw Error(
        fmt::format("{}: line {}: this request takes {} tokens, but {}", traffic.requests_file,
                    list->longest_line, list->longest,
                    list->longest > positions
                        ? fmt::format("the model has {} positions; leave it out", positions)
                        : fmt::format("the context is {}; raise -c, or leave the request out",
                                      *asked.context)));
  }
  asked.context = asked.context.value_or(list->longest);
  asked.prompt = list->mean(&Request::prompt);
  asked.gen = std::min(list->mean(&Request::gen), *asked.context - *asked.prompt);
  return list;
}

std::optional<Calibration> take_calibration(const Traffic& traffic, const Scenario& scenario) {
  if (traffic.calibration_file.empty()) return std::nullopt;
  Calibration found = read_calibration(traffic.calibration_file);
  const auto require = [&](const std::string& there, const std::string& here) {
    if (there == here) return;
    throw Error(
        printable(fmt::format("{} is of {}, but this plan is for {}; calibrate again with "
                              "`verify --server URL --calibrate FILE`",
                              traffic.calibration_file, there, here)));
  };
  require(found.model_name, scenario.model_name);
  if (!found.covers(scenario.profiles))
    require(found.setting, Calibration::setting_of(scenario.profiles));
  if (counts_blocks(scenario.consumer)) require(found.server, scenario.consumer);
  return found;
}

Server server_for(const Scenario& scenario, const Stages& stages, const PipelineCost& cost,
                  const Generation& generation, int longest, int sequences, int batch_tokens) {
  // SGLang keeps the end of its context from a request.
  constexpr int spare_tokens = 6;
  const bool is_sglang = scenario.consumer == "sglang";
  const auto needed =
      static_cast<int>(tokens_kept(longest + (is_sglang ? spare_tokens : 0), generation.positions));
  CacheQuestion question{.context = std::max(generation.context, needed),
                         .sequences = sequences,
                         .batch_tokens = std::max(batch_tokens, sequences)};
  const auto tokens = static_cast<int>(
      std::min<std::int64_t>(question.batch_tokens, std::int64_t{sequences} * generation.context));
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const auto& [type, host, layers] = stages[i];
    const Results& profile = scenario.profiles[type];
    const Capacity& capacity = scenario.problem.types[type].capacity;
    double counted_bytes = 0;
    double peak_bytes = 0;
    for (int number = layers.first; number <= layers.last; ++number) {
      const Curves& curves = capacity.layer(number).curves;
      add_cache_parts(curves, i, question.parts);
      counted_bytes =
          std::max(counted_bytes, curves.at(Workload::prefill(generation.prompt)).peak_bytes);
      peak_bytes = std::max(
          peak_bytes, batch_peak_bytes(curves, profile.generation->prompt, tokens, sequences));
    }
    const auto ranks = static_cast<int>(stages.size()) * scenario.layout.degree;
    question.room_bytes.push_back(
        cost.stages[i].headroom_bytes + cost.stages[i].cache_bytes -
        std::max(peak_bytes - counted_bytes, 0.0) -
        further_reserve(scenario.consumer, profile, capacity, ranks, sequences));
    question.is_on_cpu = !profile.is_accelerated();
    // The rest of a computer's memory is for its other programs, unless the user has said
    // otherwise.
    if (question.is_on_cpu && capacity.reserve_bytes > 0) question.takes_all = false;
  }
  if (question.parts.empty())
    throw Error("these results record no cache, so no server can be planned");
  Server server;
  server.context = question.context;
  server.cache = is_sglang ? sglang_cache(question) : vllm_cache(question);
  server.sequences = std::clamp(server.cache.most_sequences, 1, sequences);
  server.batch_tokens = static_cast<int>(
      std::max<std::int64_t>(question.batch_tokens, server.cache.hybrid_page_tokens));
  server.mixes = !is_sglang;
  return server;
}

BatchTimes batch_times(const Scenario& scenario, const Stages& stages, int sequences, int context) {
  Problem problem = narrowed_to(scenario.problem, stages);
  const auto pass = [&](const Workload& workload) {
    set_pass(problem, workload);
    std::vector<double> seconds;
    for (const StageCost& stage : cost_of(problem, stages).stages)
      seconds.insert(seconds.end(), {stage.compute_s, stage.transfer_s});
    return seconds;
  };
  return {pass, sequences, context, largest_measured_batch(scenario)};
}

std::vector<Stages> server_candidates(const Scenario& scenario, const Problem& step,
                                      const Stages& found, const Generation& generation,
                                      int batch) {
  const Stages order = host_by_host(scenario, found);
  std::vector<Stages> all;
  if (std::ranges::equal(order, found, {}, &Stage::host, &Stage::host)) all.push_back(found);
  if (order.size() == 1) return all;

  const Problem prefill = problem_at(step, Workload::prefill(generation.prompt));
  Problem request = problem_at(step, Workload::decode(batch, generation.typical_context()));
  const double passes = static_cast<double>(generation.gen - 1) / batch;
  for (std::size_t type = 0; type < request.types.size(); ++type) {
    request.types[type].capacity.ranges.clear();
    for (int number = 1; number <= request.layers(); ++number) {
      LayerCost& layer = request.types[type].capacity.layers[number - 1];
      layer.time_s = prefill.types[type].capacity.layer(number).time_s + passes * layer.time_s;
      layer.peak_bytes = step.types[type].capacity.layer(number).peak_bytes;
      layer.queued.reset();
    }
  }
  for (const Problem* problem : {&std::as_const(request), &step}) {
    const Stages own = cut_in_order(*problem, order);
    if (!own.empty() && std::ranges::count(all, own) == 0) all.push_back(own);
  }
  return all;
}

SummaryLine replicas_line(const Scenario& scenario, const Stages& stages) {
  std::vector<std::vector<std::string>> others;
  std::set<std::string> hosts;
  for (int replica = 0; replica < scenario.replicas; ++replica) {
    std::vector<std::string>& groups = others.emplace_back();
    for (const Stage& stage : stages) {
      const Seat seat = scenario.seat_of(stage.host, replica);
      groups.push_back(seat.name);
      hosts.insert(seat.host);
    }
  }
  others.erase(others.begin());
  return {"Replicas",
          fmt::format("{} copies of these stages run on {}, and the rates are of them all",
                      scenario.replicas, counted(std::ssize(hosts), "host")),
          {{"replicas", scenario.replicas}, {"replica_hosts", others}}};
}

Merit merit_of(Load load, std::optional<double> rate) {
  load.is_rough = true;
  if (!load.server.cache.holds_context)
    return {std::numeric_limits<double>::lowest(), "no room for a request"};
  const double kept_up = load.kept_up();
  if (rate && *rate < kept_up) {
    const Latencies found = load.at(*rate);
    const double answer_s =
        found.ttft_p50_s + (load.list->mean(&Request::gen) - 1) * found.tpot_p50_s;
    if (load.is_within(found)) return {1 / answer_s, "an answer in " + format_seconds(answer_s)};
  }
  const double highest = load.highest_below(kept_up);
  if (highest == 0) return {-1e12 / kept_up, "no rate within the limits"};
  return {rate ? -1 / highest : highest, "at most about " + requests_text(highest)};
}

void check_rate(const Load& load, std::optional<double> rate) {
  const double kept_up = load.kept_up();
  if (rate && *rate < kept_up && load.is_within(load.at(*rate))) return;
  const double highest = load.highest_below(kept_up);
  if (highest == 0) {
    const Latencies alone = load.at(kept_up / 1000);
    throw Error(fmt::format(
        "no rate is within the limits: even with no other load, the 99th percentile is {} for the "
        "first token, and {} per token",
        format_seconds(alone.ttft_p99_s), format_seconds(alone.tpot_p99_s)));
  }
  if (!rate) return;
  throw Error(fmt::format("{} cannot be kept up{}; the highest rate that can is {}",
                          rate_text(*rate, "requests"), *rate < kept_up ? " within the limits" : "",
                          requests_text(highest)));
}

SummaryLines describe_load(const Load& load, std::optional<double> rate) {
  // At the very highest rate the queue has no end, and so no percentiles.
  constexpr double usual_share = 0.8;
  const double kept_up = load.kept_up();
  const double highest = load.highest_below(kept_up);
  const bool has_limits = load.most_ttft_s || load.most_tpot_s;
  const double shown = rate.value_or(highest < kept_up ? highest : usual_share * kept_up);
  const Latencies found = load.at(shown);
  Json curve = Json::array();
  Load rough = load;
  rough.is_rough = true;
  for (const double share : {0.05, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95}) {
    curve.push_back({{"request_rate", share * kept_up}});
    curve.back().update(rough.at(share * kept_up).values());
  }
  const RequestList& list = *load.list;
  return {{"Requests",
           fmt::format("{} {}, with {}prompts of {} and answers of {}", requests_text(shown),
                       list.own_rate ? "in the file's own pattern" : "at random",
                       list.requests.size() > 1 ? "on average " : "", list.mean(&Request::prompt),
                       list.mean(&Request::gen)),
           {{"request_rate", shown}, {"latency_curve", curve}}},
          {"First token", percentiles_text(found.ttft_p50_s, found.ttft_p99_s), found.values()},
          {"Per token", percentiles_text(found.tpot_p50_s, found.tpot_p99_s)},
          {"Most load",
           (has_limits ? requests_text(highest) + " within the limits, and without them " : "") +
               requests_text(kept_up),
           {{"requests_per_s", highest},
            {"saturated_requests_per_s", kept_up},
            {"sustained_tokens_per_s", highest * list.mean(&Request::gen)}}}};
}

}  // namespace shardprof

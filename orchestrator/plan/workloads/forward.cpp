#include "orchestrator/plan/workloads/forward.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/reserve.hpp"
#include "orchestrator/plan/search/ties.hpp"

namespace shardprof {
namespace {

/// Returns the one with the least bottleneck.
Plan plan_within(const Problem& problem, std::optional<double> latency_s) {
  Plan plan = find_plan(problem);
  if (plan.stages.empty() ||
      cost_of(problem, plan.stages).latency_s <= latency_s.value_or(unlimited))
    return plan;
  return find_quickest_plan(problem, bottleneck_of(problem),
                            TimeLimit{latency_of(problem), *latency_s});
}

class ForwardPipeline final : public Pipeline {
 public:
  using Pipeline::Pipeline;
  std::unique_ptr<Pipeline> copy() const override {
    return std::make_unique<ForwardPipeline>(*this);
  }

  void search() override {
    const Problem& problem = scenario.problem;
    const std::optional<double> latency_s = request.limits.latency_s;
    const auto search = [&](const Problem& one) { return plan_within(one, latency_s); };
    const auto is_within = [&](const Stages& stages) {
      return cost_of(problem, stages).latency_s <= latency_s.value_or(unlimited);
    };
    plan = search(problem);
    if (plan.stages.empty()) throw Error(explain_no_plan());
    plan = settle_ties({problem, {bottleneck_of(problem)}, is_within, search}, plan);
    if (request.fills_stages && std::ssize(plan.stages) < problem.usable_hosts()) {
      Problem without_cost = problem;
      for (HostType& type : without_cost.types) type.capacity.set_hand_over({});
      if (Plan wider = search(without_cost); wider.stages.size() > plan.stages.size()) {
        notes.push_back(describe_more_stages(wider.stages, plan.stages));
        plan = std::move(wider);
      }
    }
    note_choice(latency_s ? std::nullopt : std::optional<std::string>(""));
  }

  void adopt(const Stages& stages) override { plan = {stages}; }

  double objective_s(const Stages& stages) const override {
    return cost_of(scenario.problem, stages).bottleneck_s();
  }
  std::string objective_name() const override { return "bottleneck"; }
  double samples_per_s() const override { return scenario.batch_size / objective_s(plan.stages); }
  EvenSplit even_split() const override { return even_bottleneck(scenario.problem); }
  std::string description() const override { return fmt::format("batch {}", scenario.batch_size); }

  SummaryLines speed() const override {
    const PipelineCost cost = cost_of(scenario.problem, plan.stages);
    const StageCost& slowest = cost.stages[cost.slowest];
    return {
        {"Bottleneck", fmt::format("{}, the {} of stage {}", format_seconds(cost.bottleneck_s()),
                                   slowest.transfer_s > slowest.compute_s ? "transfer" : "compute",
                                   cost.slowest + 1)},
        interval_line(),
        {"Throughput", throughput_text(samples_per_s())},
        {"Latency", format_seconds(cost.latency_s)}};
  }

  std::vector<Metric> metrics() const override {
    return {{"bottleneck_s", "bottleneck", format_seconds, "the bottleneck", "for the bottleneck"},
            {"samples_per_s", "throughput", throughput_text}};
  }
  std::vector<Metric> stage_metrics(const Figures& /*predicted_stage*/) const override {
    return {{"time_s", "time"}};
  }

  std::vector<std::string> run_notes(Transfers transfers) const override {
    const PipelineCost cost = cost_of(scenario.problem, plan.stages);
    if (cost.bottleneck_s() <= cost.stages[cost.slowest].compute_s) return {};
    return {transfers == Transfers::free
                ? "a transfer is the plan's bottleneck, but there is no network here: the "
                  "prediction is for compute alone"
                : fmt::format("the transfer after stage {} is the bottleneck", cost.slowest + 1)};
  }

  Figures predict(const Problem& as_run, Period period) const override {
    const PipelineCost cost = cost_of(as_run, plan.stages, period);
    Figures figures = predicted_stages(as_run, cost);
    figures["samples_per_s"] = scenario.batch_size / cost.bottleneck_s();
    return figures;
  }

  RunUnit unit(const Figures& predicted) const override {
    return {.seconds = predicted.at("bottleneck_s"), .least = 10, .most = 20'000, .overlaps = true};
  }

  msg::Stream stream(const Problem& /*as_run*/, const RunRound& round) const override {
    // It takes so many for the compiler to optimise a stage, and for its memory to be paged in.
    constexpr int slow_passes = 3;
    const auto stages = static_cast<int>(plan.stages.size());
    // A stage can be a full queue ahead of the next, and none may be timed while another is slow,
    // or idle.
    const int ahead = queue_slots * round.queues_per_link * (stages - 1);
    return {.warmups = round.is_cold ? slow_passes + ahead : stages,
            .timed = round.timed,
            .checked = checked_microbatches};
  }

  Figures measure(const Streams& rounds) const override {
    // While its queue fills or drains, a stage can run faster than the pipeline does.
    std::vector<double> periods_s;
    periods_s.reserve(rounds.size());
    for (const std::vector<msg::Streamed>& round : rounds)
      periods_s.push_back(std::ranges::max(round, {}, &msg::Streamed::period_s).period_s);
    Figures figures = measured_stages(rounds);
    const double period_s = record_time(figures, "bottleneck_s", periods_s);
    figures["samples_per_s"] = scenario.batch_size / period_s;
    return figures;
  }

  SummaryLine outcome(int timed, const Figures& /*measured*/, const Json& /*checked*/,
                      const std::string& match) const override {
    return {.text = fmt::format(
                "{} microbatches were timed. The outputs of {} more {} the unsplit chain's.\n",
                timed, checked_microbatches, match)};
  }
  std::string describe_mismatch() const override {
    return "the stages' outputs do not match the unsplit chain's";
  }

 private:
  std::string explain_no_plan() const {
    const Problem& problem = scenario.problem;
    if (request.limits.latency_s && fits_with(problem, 0)) {
      const Stages quickest = find_quickest_plan(problem, latency_of(problem)).stages;
      if (!quickest.empty()) {
        return "no plan is within --max-latency; the least latency is " +
               format_seconds(cost_of(problem, quickest).latency_s);
      }
    }
    return describe_no_plan(plan) + explain_obstacle(problem, scenario.names) +
           describe_fewest_hosts(problem,
                                 [](const Problem& wider) { return fits_with(wider, 0); }) +
           describe_reserves(problem);
  }
};

}  // namespace

std::unique_ptr<Pipeline> forward_pipeline(const PlanRequest& request, Scenario scenario) {
  return std::make_unique<ForwardPipeline>(request, std::move(scenario));
}

}  // namespace shardprof

#include "orchestrator/plan/workloads/training.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/formats/consumers.hpp"
#include "orchestrator/plan/formats/training_layout.hpp"
#include "orchestrator/plan/workloads/step_choice.hpp"
#include "orchestrator/plan/workloads/step_view.hpp"

namespace shardprof {
namespace {

/// Returns the host of each stage, for each replica after the first.
std::vector<std::vector<std::string>> other_replicas(const Problem& problem, const Stages& stages) {
  std::vector<std::vector<std::string>> replicas(problem.step->replicas - 1);
  for (const Stage& stage : stages) {
    const std::vector<std::string>& hosts = problem.types[stage.type].hosts;
    std::size_t place = std::ranges::find(hosts, stage.host) - hosts.begin();
    for (std::vector<std::string>& replica : replicas)
      replica.push_back(hosts.at(place += hosts.size() / problem.step->replicas));
  }
  return replicas;
}

class TrainingPipeline final : public Pipeline {
 public:
  TrainingPipeline(const PlanRequest& asked, Scenario hosts) : Pipeline(asked, std::move(hosts)) {
    scenario.problem.step = first_step(request, scenario);
  }
  std::unique_ptr<Pipeline> copy() const override {
    return std::make_unique<TrainingPipeline>(*this);
  }

  std::map<Capability, std::string> obstacles() const override {
    std::map<Capability, std::string> all = Pipeline::obstacles();
    all.erase(Capability::steps);
    all[Capability::emit] = "--emit writes stages for inference, but these results are of training";
    all[Capability::run_emitted] =
        "emitted stages are for inference, but these results are of training";
    return all;
  }

  void search() override {
    StepPlan found =
        lays_out_blocks(scenario.consumer) && step().recompute == Recompute::where_needed
            ? with_one_setting()
            : plan_step(request, scenario, step());
    scenario.problem.step = found.step;
    plan = std::move(found.plan);
    notes = std::move(found.notes);
  }

  void adopt(const Stages& stages) override {
    check_microbatches(step(), step().shape(stages.size()).hosts);
    scenario.problem.step->recomputing.reset();
    plan = {stages};
  }

  void restore(const yaml::Node& saved) override {
    const std::vector<yaml::Node>& stages = saved.at("stages").as_list();
    if (request.training.recompute || stages[0].find("recompute") == nullptr) return;
    std::set<int>& recomputing = scenario.problem.step->recomputing.emplace();
    for (int i = 0; i < std::ssize(stages); ++i) {
      if (stages[i].at("recompute").as_bool()) recomputing.insert(i);
    }
  }

  double objective_s(const Stages& stages) const override {
    return cost_of(scenario.problem, stages).step_s.value();
  }
  std::string objective_name() const override { return "step"; }
  double samples_per_s() const override {
    return static_cast<double>(samples_in_step(scenario)) / objective_s(plan.stages);
  }
  std::string description() const override { return step_text(step(), scenario.batch_size); }

  EvenSplit even_split() const override {
    // More hosts may be taken by the replicas, or may not suit the microbatches.
    Problem own = scenario.problem;
    if (step().replicas > 1 || step().schedule == Schedule::interleaved)
      own.most_stages = shape().hosts;
    if (step().schedule == Schedule::one_f_one_b)
      own.most_stages = std::min(own.most_stages, step().microbatches);
    EvenSplit even = even_bottleneck(own);
    even.values["step_s"] = even.gain.even_s = objective_s(even.stages);
    if (const double plan_s = objective_s(plan.stages); plan_s > 0)
      even.gain.share = even.gain.even_s / plan_s - 1;
    return even;
  }

  std::string tables(const Style& style) const override {
    if (scenario.is_of_stand_in()) return Pipeline::tables(style);
    const PipelineCost cost = cost_of(scenario.problem, plan.stages);
    return training_stages_tables(scenario, plan.stages, cost, style) + "\n" +
           schedule_picture(step(), cost);
  }

  Json stage_values(std::size_t index, const StageCost& cost) const override {
    const TrainingStage& stage = cost.training.value();
    Json values = Pipeline::stage_values(index, cost);
    values.update({{"forward_s", stage.work.forward_s},
                   {"backward_s", stage.work.backward_s},
                   {"gradient_transfer_s", stage.work.gradient_transfer_s},
                   {"all_reduce_s", stage.work.reduce_s},
                   {"optimizer_start_s", stage.optimizer_start_s},
                   {"optimizer_s", stage.work.optimizer_s},
                   {"recompute", stage.recomputes},
                   {"microbatches_held", stage.held},
                   {"weights_bytes", whole_bytes(stage.weights_bytes)},
                   {"gradient_bytes", whole_bytes(stage.gradient_bytes)},
                   {"optimizer_bytes", whole_bytes(stage.optimizer_bytes)},
                   {"master_bytes", whole_bytes(stage.master_bytes)},
                   {"saved_bytes", whole_bytes(stage.saved_bytes)}});
    return values;
  }

  SummaryLines speed() const override {
    const PipelineCost cost = cost_of(scenario.problem, plan.stages);
    const double step_s = cost.step_s.value();
    double busy_s = 0;
    for (const StageCost& stage : cost.stages)
      busy_s += step().microbatches * stage.compute_s + stage.training->work.optimizer_s;
    const double idle = step_s > 0 ? 1 - busy_s / step_s / shape().hosts : 0;
    const auto replicas = other_replicas(scenario.problem, plan.stages);
    const auto hosts = [&](const std::vector<std::string>& replica) {
      return printable(join(std::span(replica).first(shape().hosts), ", "));
    };
    return {{"Step",
             fmt::format("{} for {}, with the hosts idle for {:.0f}% of it", format_seconds(step_s),
                         counted(samples_in_step(scenario), "sample"), 100 * std::max(idle, 0.0)),
             {{"step_s", step_s},
              {"schedule", schedule_name()},
              {"optimizer", scenario.profiles.at(0).training->optimizer},
              {"microbatches", step().microbatches},
              {"stages_per_host", step().stages_per_host},
              {"global_batch", samples_in_step(scenario)}}},
            interval_line(),
            {"Throughput", throughput_text(samples_per_s())},
            {replicas.empty() ? "" : "Replicas",
             "the same stages also run on " + join(replicas, "; on ", hosts),
             {{"replicas", step().replicas}, {"replica_hosts", replicas}}},
            {plan.bound_s || is_unproved ? "" : "Search", "exact"}};
  }

  Json intervals(const Problem& problem) const override {
    Json all = Pipeline::intervals(problem);
    all["step_interval_s"] = interval_json(interval_of(problem, plan.stages, [&](Period period) {
      return cost_of(problem, plan.stages, period).step_s.value();
    }));
    return all;
  }

  ConsumerPlan for_consumer(const std::string& format) const override {
    ConsumerPlan given = Pipeline::for_consumer(format);
    std::ranges::move(training_advice(scenario, plan.stages, format),
                      std::back_inserter(given.warnings));
    if (format == "megatron" && !request.training.global_batch) {
      given.notes.push_back(
          fmt::format("the plan is for a global batch of {}; give yours with --global-batch",
                      samples_in_step(scenario)));
    }
    return given;
  }

  std::vector<Metric> metrics() const override {
    return {{"step_s", "step", format_seconds, "a step", "for a step"},
            {"samples_per_s", "throughput", throughput_text}};
  }
  std::vector<Metric> stage_metrics(const Figures& predicted_stage) const override {
    return {{"forward_s", "forward"},
            {"backward_s",
             predicted_stage.at("recompute").get<bool>() ? "backward, recomputing" : "backward"},
            {"optimizer_s", "optimiser"}};
  }

  /// The workers are one replica, and recompute where the plan does.
  Problem as_run(Transfers transfers, bool is_one_machine) const override {
    Problem problem = Pipeline::as_run(transfers, is_one_machine);
    problem.step = step();
    problem.step->replicas = 1;
    problem.step->recomputing = recomputing_stages(scenario.problem, plan.stages);
    return problem;
  }

  std::vector<std::string> run_notes(Transfers transfers) const override {
    std::vector<std::string> all = Pipeline::run_notes(transfers);
    if (step().replicas == 1) return all;
    all.insert(
        all.begin(),
        fmt::format("one of the {} replicas is run, so the prediction leaves out their all-reduce",
                    step().replicas));
    return all;
  }

  Figures predict(const Problem& as_run, Period period) const override {
    const PipelineCost cost = cost_of(as_run, plan.stages, period);
    Figures figures = predicted_stages(as_run, cost);
    for (std::size_t i = 0; i < plan.stages.size(); ++i) {
      const StageCost& stage = cost.stages[i];
      Figures& own = figures["stages"][i];
      add_stage_times(own, stage.training->work.forward_s - stage.hand_over_s / 2,
                      stage.training->work.optimizer_s, stage.training->recomputes);
      if (!own.contains("peak_device_bytes")) continue;
      double bytes = stage.memory_bytes;
      for (std::size_t same = i % shape().hosts; same < plan.stages.size(); same += shape().hosts)
        bytes -= model_of(as_run, plan.stages[same]).training_buffer_bytes();
      own["peak_device_bytes"] = whole_bytes(bytes);
    }
    figures.update({{"step_s", *cost.step_s}, {"samples_per_s", samples_run() / *cost.step_s}});
    return figures;
  }

  RunUnit unit(const Figures& predicted) const override {
    return {.seconds = predicted.at("step_s"), .least = 3, .most = 1000};
  }

  msg::Stream stream(const Problem& as_run, const RunRound& round) const override {
    const std::set<int>& recomputing = as_run.step->recomputing.value();
    msg::Train train{.shape = shape(),
                     .optimizer = scenario.profiles[0].workload().optimizer,
                     .recomputing = {recomputing.begin(), recomputing.end()}};
    for (const TiedWeights& tied : as_run.tied) {
      const std::vector<std::size_t> stages = tied.stages_among(plan.stages);
      if (stages.size() < 2) continue;
      for (const std::string& name : tied.names)
        train.tied.push_back({name, hosts_of(stages, shape())});
    }
    return {.warmups = round.is_cold ? 1 : 0, .timed = round.timed, .train = train};
  }

  Figures measure(const Streams& rounds) const override {
    Figures figures = measured_stages(rounds);
    const std::set<int> recomputing = recomputing_stages(scenario.problem, plan.stages);
    for (std::size_t i = 0; i < plan.stages.size(); ++i) {
      Figures& own = figures["stages"][i];
      add_stage_times(own,
                      median_of(rounds, i, [](const auto& one) { return one.trained.forward_s; }),
                      median_of(rounds, i, [](const auto& one) { return one.trained.optimizer_s; }),
                      recomputing.contains(static_cast<int>(i)));
      // The heap can still grow in later steps.
      own["peak_rss_bytes"] = rounds.back()[i].peak_rss_bytes;
    }
    const double step_s =
        record_time(figures, "step_s",
                    all_samples(rounds, 0, [](const auto& one) { return one.trained.step_s; }));
    figures["samples_per_s"] = samples_run() / step_s;
    return figures;
  }

  SummaryLine outcome(int timed, const Figures& measured, const Json& checked,
                      const std::string& match) const override {
    return {.text = fmt::format("{} {} timed. The loss of {:.4g} and the gradients of one more {} "
                                "the unsplit model's.\n",
                                counted(timed, "step"), timed > 1 ? "were" : "was",
                                checked.at("loss").get<double>(), match),
            .values = {{"schedule", schedule_name()},
                       {"microbatches", step().microbatches},
                       {"batch_size", scenario.batch_size},
                       {"steps", timed},
                       {"step_s", measured.at("step_s")},
                       {"gradients_match", checked.at("outputs_match")}}};
  }
  std::string describe_mismatch() const override {
    return "the stages' gradients do not match the unsplit model's";
  }

 private:
  const Step& step() const { return scenario.problem.step.value(); }
  StepShape shape() const { return step().shape(plan.stages.size()); }
  std::string_view schedule_name() const { return schedule_names.at(std::size_t(step().schedule)); }
  /// Returns the samples in a step of the one replica that is run.
  double samples_run() const {
    return static_cast<double>(scenario.batch_size) * step().microbatches;
  }

  static void add_stage_times(Figures& stage, double forward_s, double optimizer_s,
                              bool recomputes) {
    stage.update({{"forward_s", forward_s},
                  {"backward_s", stage.at("time_s").get<double>() - forward_s},
                  {"optimizer_s", optimizer_s},
                  {"recompute", recomputes}});
  }

  /// Megatron and torchtitan have one setting for all stages, so either all recompute or none does.
  StepPlan with_one_setting() const {
    StepPlan best;
    for (const Recompute recompute : {Recompute::never, Recompute::always}) {
      Step first = step();
      first.recompute = recompute;
      try {
        StepPlan own = plan_step(request, scenario, first);
        if (own.microbatch_s() < best.microbatch_s()) best = std::move(own);
      } catch (const Error&) {
        if (recompute == Recompute::always && best.plan.stages.empty()) throw;
      }
    }
    return best;
  }
};

}  // namespace

void check_training(const PlanRequest& request, const Scenario& scenario) {
  const TrainingRequest& asked = request.training;
  const std::string& optimizer = scenario.profiles[0].training->optimizer;
  if (asked.optimizer.value_or(optimizer) != optimizer) {
    throw UsageError(
        fmt::format("these results are of training with {}; profile with --optimizer {}", optimizer,
                    *asked.optimizer));
  }
  if (asked.microbatches > limits::microbatches)
    throw UsageError(fmt::format("a step has at most {} microbatches", limits::microbatches));
  if (request.limits.latency_s)
    throw UsageError("--max-latency is for forward passes, but these results are of training");
  if (counts_blocks(request.cuts_for) || request.cuts_for == "device-map")
    throw UsageError("these results are of training, so they say nothing of " + request.cuts_for);
  const Schedule schedule = asked.schedule.value_or(Schedule::one_f_one_b);
  if (request.cuts_for == "megatron" && schedule == Schedule::gpipe)
    throw UsageError("Megatron has no GPipe schedule; leave out --schedule");
  if (request.cuts_for == "deepspeed" && schedule != Schedule::one_f_one_b) {
    throw UsageError(
        fmt::format("DeepSpeed has no {} schedule; leave out --schedule", title_of(schedule)));
  }
  // A split_spec sends values past the next stage, which PyTorch refuses under that schedule.
  if ((request.cuts_for == "balance" || request.cuts_for == "split-spec") &&
      schedule == Schedule::interleaved) {
    throw UsageError(
        "a " + request.cuts_for +
        " cannot be interleaved; in Python, Plan.pipeline_stages() builds such stages");
  }
}

std::unique_ptr<Pipeline> training_pipeline(const PlanRequest& request, Scenario scenario) {
  return std::make_unique<TrainingPipeline>(request, std::move(scenario));
}

}  // namespace shardprof

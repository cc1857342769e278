#include "orchestrator/profile/sweep.hpp"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <random>

#include "common/text.hpp"
#include "orchestrator/process/worker.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

using State = Job::State;
using testing::Each;
using testing::ElementsAre;
using testing::Field;

/// Its one tensor's shape names the layer that it is meant for.
SharedBundle input_of(int layer) {
  return std::make_shared<Bundle>(
      Bundle{{.tensors = {{.sizes = {layer}}}}, Segment::publish(0, {})});
}

/// Plays the workers and the observer. A pass is logged as "w3" (warm-up) or "t1-2" (timed), with a
/// prime for the second workload.
class Stage final : public Executor, public SweepObserver {
 public:
  std::uint64_t layer_bytes = 100;
  /// May change the outcome of a worker's nth pass, or throw.
  std::function<void(const LayerRange&, int, PassOutcome&)> script = [](auto&&...) {};
  SweepSettings settings{.rule = {.warmup_passes = 1, .iterations = 2},
                         .budget = {.most_workers = 100}};
  std::vector<Workload> workloads{1};
  std::vector<Job> jobs;
  std::vector<std::string> passes;
  std::vector<std::string> failures;
  std::vector<LayerRange> too_large;
  std::vector<std::vector<LayerRange>> preloads;
  std::set<int> equal_layers;
  std::size_t workload = 0;  // of the pass at hand
  int alive = 0;
  int most_alive = 0;

  std::string run(const Modes& modes, LayerRange layers, const Results* earlier = nullptr) {
    jobs = plan_jobs(modes, layers, workloads, earlier);
    run_sweep(jobs, {{1, input_of(1)}}, settings, *this, *this);
    EXPECT_EQ(alive, 0);
    return join(passes, " ");
  }

  std::uint64_t expected_weights_bytes(const LayerRange& range) const override {
    return layer_bytes * range.size();
  }
  std::unique_ptr<RangeWorker> start(const LayerRange& range,
                                     const std::vector<Workload>& /*workloads*/,
                                     const Bundle& inputs) override {
    const auto stand_in = settings.stand_ins.find(range.first - 1);
    EXPECT_EQ(inputs.layout.tensors.at(0).sizes,
              Shape{stand_in == settings.stand_ins.end() ? range.first : stand_in->second + 1});
    return std::make_unique<Actor>(*this, range);
  }
  std::vector<std::string> describe_work(const std::vector<int>& layers) override {
    std::vector<std::string> works(layers.size());
    std::ranges::transform(layers, works.begin(),
                           [&](int layer) { return equal_layers.contains(layer) ? "equal" : ""; });
    return works;
  }
  SharedBundle make_up_outputs(int layer, const Workload& /*workload*/,
                               const Bundle& /*inputs*/) override {
    passes.push_back(fmt::format("m{}", layer));
    return input_of(layer + 1);
  }
  void evict(std::uint64_t /*bytes*/) override { passes.emplace_back("e"); }
  void preload(const std::vector<LayerRange>& ranges) override {
    if (!ranges.empty()) preloads.push_back(ranges);
  }
  void starting(const SweepAction& /*step*/) override {}
  void measured(const Job& /*job*/) override {}
  void finished(const Job& /*job*/) override {}
  void failed(const RowUpdates::Failed& failure) override {
    failures.push_back(to_string(failure.range) + ": " + failure.cause);
  }
  void over_budget(const LayerRange& range, const Footprint& /*needed*/) override {
    too_large.push_back(range);
  }

 private:
  class Actor final : public RangeWorker {
   public:
    Actor(Stage& stage, LayerRange range)
        : stage_(stage), range_(range), loaded_{1, stage.expected_weights_bytes(range)} {
      stage.most_alive = std::max(stage.most_alive, ++stage.alive);
    }
    ~Actor() override { --stage_.alive; }
    const msg::Loaded& loaded() const override { return loaded_; }
    void begin_release() override {}
    std::optional<msg::Released> release() override { return {}; }
    PassOutcome pass(const msg::Pass& request) override {
      PassOutcome outcome{.time = {static_cast<double>(++passes_)},
                          .memory = {.footprint = {loaded_.weights_bytes}},
                          .turn_s = 1,
                          .inputs = {{"torch.float32", {1}}},
                          .published = request.publish ? input_of(range_.last + 1) : nullptr};
      stage_.workload = request.workload;
      stage_.script(range_, passes_, outcome);
      stage_.passes.push_back(fmt::format("{}{}{}{}", request.timed ? 't' : 'w', range_.first,
                                          range_.size() > 1 ? fmt::format("-{}", range_.last) : "",
                                          std::string(request.workload, '\'')));
      return outcome;
    }

   private:
    Stage& stage_;
    LayerRange range_;
    msg::Loaded loaded_;
    int passes_ = 0;
  };
};

template <typename Matcher>
auto has_samples(const Matcher& matcher) {
  return Field(&Job::samples, Field(&Samples::total_s, matcher));
}

const Modes individual{.individual = true};
const Modes all_modes{true, true, true};

TEST(Sweep, TakesOnePassFromEachLayerPerRoundAndKeepsOnlyTheTimedOnes) {
  Stage stage;
  stage.settings.rule.warmup_passes = 2;
  EXPECT_EQ(stage.run(individual, {1, 3}), "w1 w2 w3 w1 w2 w3 t1 t2 t3 t1 t2 t3");
  EXPECT_THAT(stage.jobs, Each(has_samples(ElementsAre(3, 4))));
}

TEST(Sweep, TakesEachWorkloadThroughAllLayersBeforeTheNextInOneWorkerEach) {
  Stage stage;
  stage.workloads = {Workload::decode(1, 9), Workload::prefill(8)};
  EXPECT_EQ(stage.run(individual, {1, 2}), "w1 w2 w1' w2' t1' t2' t1 t2 t1' t2' t1 t2");
  EXPECT_THAT(stage.jobs, Each(has_samples(ElementsAre(4, 6))));
  EXPECT_THAT(stage.jobs[1].others.at(0).samples.total_s, ElementsAre(3, 5));
}

TEST(Sweep, TimesOnlyOnceALongPromptThatTheOtherAttentionReadsFarSooner) {
  for (const auto& [slow_s, samples] : {std::pair{2.1, 1}, {1.9, 3}}) {
    Stage stage;
    stage.settings.rule = StoppingRule{.warmup_passes = 0}.for_joint_passes();
    stage.workloads = {Workload::decode(1, 9), Workload::prefill(8), Workload::prefill(8)};
    stage.workloads.back().without_flash = true;
    stage.script = [&](const LayerRange& /*range*/, int /*pass*/, PassOutcome& outcome) {
      if (stage.workload == 2) outcome.turn_s = slow_s;
    };
    stage.run(individual, {1, 2});
    for (const Job& job : stage.jobs) {
      EXPECT_EQ(job.state, State::done);
      EXPECT_EQ(job.others.at(0).samples.total_s.size(), 3);
      EXPECT_EQ(std::ssize(job.others.at(1).samples.total_s), samples);
    }
  }
}

TEST(Sweep, RunsNoLayerThatHasAStandInAndClearsTheCachesBeforeEachTimedRound) {
  Stage stage;
  stage.settings.stand_ins = {{3, 2}, {4, 2}};
  stage.settings.evict_bytes = 1;
  Results earlier;
  earlier.layer_rows = {{{3, 3}, {}}, {{4, 4}, {}}};
  EXPECT_EQ(stage.run(individual, {1, 5}, &earlier), "w1 w2 w5 e t1 t2 t5 e t1 t2 t5");
}

TEST(Sweep, GoesOnPastALayerThatRunsOutOfMemoryAlone) {
  Stage stage;
  stage.script = [](const LayerRange& range, int /*pass*/, PassOutcome& /*outcome*/) {
    if (range.first == 1) throw OutOfMemory("no room");
  };
  EXPECT_EQ(stage.run(individual, {1, 2}), "m1 w2 t2 t2");
  EXPECT_THAT(stage.failures, ElementsAre("layer 1: no room"));
}

TEST(Sweep, LoadsLayersTogetherOnlyWellWithinTheBudget) {
  Stage stage;
  stage.settings.budget.memory.host_bytes = 600;
  stage.run(individual, {1, 6});
  EXPECT_THAT(stage.preloads, ElementsAre(ElementsAre(LayerRange{2, 2}, LayerRange{3, 3})));
}

TEST(Sweep, TopsUpEachWorkloadFromItsOwnSamples) {
  Stage stage;
  stage.workloads = {Workload::decode(1, 9), Workload::prefill(8)};
  Results earlier;
  earlier.layer_rows[{1, 1}] = {.complete = false,
                                .samples = {{7, 7}},
                                .points = {{.phase = "prefill", .context = 8, .samples = {{9}}}}};
  EXPECT_EQ(stage.run(individual, {1, 1}, &earlier), "w1 w1' t1'");
  EXPECT_THAT(stage.jobs[0].others.at(0).samples.total_s, ElementsAre(9, 3));
}

TEST(Sweep, WithoutWarmUpTheFirstPassIsASample) {
  Stage stage;
  stage.settings.rule.warmup_passes = 0;
  EXPECT_EQ(stage.run(individual, {1, 2}), "t1 t2 t1 t2");
}

TEST(Sweep, ModesShareRoundsAndMeasureNoRangeTwice) {
  Stage stage;
  stage.settings.rule.iterations = 1;
  EXPECT_EQ(stage.run(all_modes, {1, 3}), "w1 w2 w3 w1-3 w1-2 t1 t2 t3 t1-3 t1-2");
  EXPECT_TRUE(stage.jobs[0].as_layer && stage.jobs[0].as_range);
}

TEST(Sweep, EarlierLayersRunOnceUntimedToMakeTheInput) {
  Stage stage;
  EXPECT_EQ(stage.run(individual, {3, 3}), "w1 w2 w3 t3 t3");
  EXPECT_EQ(stage.most_alive, 1);
}

TEST(Sweep, GroupsStayWithinTheBudget) {
  Stage stage;
  stage.settings.budget.memory.host_bytes = 250;
  EXPECT_EQ(stage.run(individual, {1, 3}), "w1 w2 t1 t2 t1 t2 w3 w1 t3 t1 t3 t1");
  EXPECT_EQ(stage.most_alive, 2);
}

TEST(Sweep, AWorkerThatOutgrowsTheBudgetSendsTheLastOneToTheNextGroup) {
  Stage stage;
  stage.settings.budget.memory.host_bytes = 250;
  stage.script = [](const LayerRange& range, int pass, PassOutcome& outcome) {
    if (range.first == 1 && pass == 3) outcome.memory.footprint.host_bytes = 200;
  };
  EXPECT_THAT(stage.run(individual, {1, 2}), testing::StartsWith("w1 w2 t1 t2 t1 w2 t2 "));
  EXPECT_THAT(stage.jobs, Each(has_samples(testing::SizeIs(2))));
}

TEST(Sweep, ALayerOverTheBudgetRunsAloneButARangeThatCannotFitFails) {
  Stage stage;
  stage.settings.budget.memory.host_bytes = stage.settings.budget.largest_range.host_bytes = 50;
  EXPECT_EQ(stage.run(all_modes, {1, 2}), "w1 t1 t1 w2 t2 t2 w1 t1 t1");
  EXPECT_THAT(stage.too_large, testing::Contains(LayerRange{2, 2}));
  EXPECT_THAT(stage.failures, ElementsAre(testing::StartsWith("layers 1-2: its 200 B of weights")));
}

TEST(Sweep, ADisturbedPassIsTakenAgain) {
  Stage stage;
  stage.script = [](const LayerRange&, int pass, PassOutcome& out) { out.disturbed = pass == 2; };
  stage.run(individual, {1, 1});
  EXPECT_THAT(stage.jobs[0].samples.total_s, ElementsAre(3, 4));
}

TEST(Sweep, AFailureBlocksOnlyTheLayersThatLackItsOutput) {
  for (const int failing_pass : {1, 2}) {
    Stage stage;
    stage.script = [&](const LayerRange& range, int pass, PassOutcome&) {
      if (range.first == 2 && pass == failing_pass) throw WorkerFailure("no");
    };
    stage.run(individual, {1, 3});
    EXPECT_THAT(stage.failures, ElementsAre("layer 2: no"));
    EXPECT_EQ(stage.jobs[0].state, State::done);
    EXPECT_EQ(stage.jobs[1].state, State::failed);
    EXPECT_EQ(stage.jobs[2].state, failing_pass == 1 ? State::blocked : State::done);
  }
}

TEST(Sweep, WorkersLostWithThePrimedProcessStartAgain) {
  Stage stage;
  stage.script = [](const LayerRange& range, int pass, PassOutcome&) {
    if (range.first == 2 && pass == 2) throw PrimedFailure("gone");
  };
  EXPECT_EQ(stage.run(individual, {1, 3}), "w1 w2 w3 t1 w1 w3 t1 t3 t3");
  EXPECT_THAT(stage.failures, ElementsAre("layer 2: gone"));
}

TEST(Sweep, ResumesByToppingUpWhatIsUnfinished) {
  Results earlier;
  earlier.layer_rows[{1, 1}] = {.complete = true};
  earlier.layer_rows[{2, 2}] = {.complete = false, .samples = {{9}}};
  Stage stage;
  EXPECT_EQ(stage.run(individual, {1, 3}, &earlier), "w1 w2 w3 t2 t3 t3");
  EXPECT_THAT(stage.jobs[0].samples.total_s, ElementsAre(9, 2));
}

TEST(Sweep, RangesOfTheUsersChoiceJoinTheRounds) {
  Stage stage;
  stage.settings.rule = {.warmup_passes = 0, .iterations = 1};
  const Modes modes{.individual = true, .range = true, .more_ranges = {{2, 3}, {1, 3}, {2, 3}}};
  EXPECT_EQ(stage.run(modes, {1, 3}), "t1 t2 t3 t1-3 t2-3");
}

TEST(Sweep, OnlyTheLayersThatAreNotYetSteadyGoOnWarmingUp) {
  Stage stage;
  stage.settings.rule = {.iterations = 1};
  stage.script = [](const LayerRange& range, int pass, PassOutcome& outcome) {
    outcome.time.total_s = range.first == 1 ? 1 : std::max(1, 5 - pass);
  };
  EXPECT_EQ(stage.run(individual, {1, 2}), "w1 w2 w1 w2 w1 w2 w1 w2 w2 w2 t1 t2");
  EXPECT_EQ(stage.jobs[1].first_pass_s, 4);
}

TEST(Sweep, ASteadyLayerStaysInTheRoundsOfANoisyOne) {
  for (const auto& [noise, samples] : {std::pair{0.0, 10}, {0.5, 30}}) {
    Stage stage;
    stage.settings.rule = {.warmup_passes = 0};
    stage.script = [&](const LayerRange& range, int pass, PassOutcome& outcome) {
      outcome.time.total_s = range.first == 2 && pass % 2 == 0 ? 1 + noise : 1;
    };
    stage.run(individual, {1, 2});
    EXPECT_THAT(stage.jobs, Each(has_samples(testing::SizeIs(samples))));
  }
}

/// Returns the rounds of one layer, each `round_s` long, whose samples alternate by `noise`.
std::size_t rounds(double noise, double round_s, const StoppingRule& rule = {}) {
  Stage stage;
  stage.settings.rule = rule;
  stage.script = [&](const LayerRange& /*range*/, int pass, PassOutcome& outcome) {
    outcome.time.total_s = pass % 2 == 0 ? 1 + noise : 1 - noise;
    outcome.turn_s = round_s;
  };
  stage.run(individual, {1, 1});
  return stage.jobs.at(0).samples.total_s.size();
}

TEST(Rounds, EndOnceTheTimeIsKnownToTwoPercent) {
  EXPECT_EQ(rounds(0.019, 1), 10);
  EXPECT_EQ(rounds(0.021, 1), 30);
}

TEST(Rounds, GoOnForAFewSecondsWhenTheyAreShort) {
  EXPECT_EQ(rounds(0.1, 1.0 / 32), 96);
  EXPECT_EQ(rounds(0.1, 1e-6), most_samples);
}

TEST(Rounds, KeepToATimeLimitButTakeFiveSamples) {
  EXPECT_EQ(rounds(0.1, 1, {.max_time_s = 100}), 100);
  EXPECT_EQ(rounds(0.1, 1, {.max_time_s = 7}), 7);
  EXPECT_EQ(rounds(0.1, 60, {.max_time_s = 7}), 5);
  EXPECT_EQ(rounds(0.1, 1, {.sample_cap = 1}), 5);
}

TEST(Rounds, AreExactlyAsManyAsAskedFor) {
  EXPECT_EQ(rounds(0, 1, {.iterations = 2000}), 2000);
  EXPECT_EQ(rounds(0.5, 1, {.iterations = 1}), 1);
}

/// Layers 2 to 21 are equal. `seconds` is given the layer, the workload and the worker's pass.
void run_equal_layers(Stage& stage, const std::function<double(int, std::size_t, int)>& seconds) {
  stage.settings.rule.warmup_passes.reset();
  stage.settings.rule.iterations.reset();
  for (int layer = 2; layer <= 21; ++layer) stage.equal_layers.insert(layer);
  stage.script = [&](const LayerRange& range, int pass, PassOutcome& outcome) {
    outcome.turn_s = outcome.time.total_s = seconds(range.first, stage.workload, pass);
    outcome.memory.figures.peak_bytes = 1000 + stage.workload;
    if (pass == 1 && stage.workloads.size() > 1)
      outcome.first_prompt = {seconds(range.first, 1, 0), range.first == 10 ? 1500U : 1001U};
  };
  stage.run(individual, {1, 22});
}

const std::vector<Workload> conversation{Workload::decode(1, 600), Workload::prefill(512),
                                         Workload::decode(2, 9), Workload::decode(8, 640)};

std::ptrdiff_t count_of(const Stage& stage, const char* pattern) {
  return std::ranges::count_if(stage.passes, testing::Matches(testing::MatchesRegex(pattern)));
}

TEST(EqualLayers, NeedFiveSamplesEachAndOnlyOneWarmsUpUntilItIsSteady) {
  Stage stage;
  run_equal_layers(stage, [](int layer, auto&&...) { return 0.01 + 1e-5 * layer; });
  EXPECT_THAT(stage.jobs, Each(has_samples(testing::SizeIs(5))));
  EXPECT_EQ(count_of(stage, "w2"), 4);
  EXPECT_EQ(count_of(stage, "w3"), 2);
  const Job& job = stage.jobs[4];
  EXPECT_EQ(job.pooled.value().pool.first_layer, 2);
  EXPECT_EQ(job.pooled->pool.layers, 20);
  EXPECT_NEAR(summarise(job.counted_samples().total_s).p50, 0.010115, 1e-9);
  EXPECT_FALSE(stage.jobs[0].pooled || stage.jobs[21].pooled);
}

TEST(EqualLayers, AreNotPooledIfThePassesAreCounted) {
  Stage stage;
  stage.equal_layers = {1, 2};
  stage.run(individual, {1, 2});
  EXPECT_FALSE(stage.jobs[0].pooled.has_value());
}

TEST(EqualLayers, LeaveFurtherWorkloadsToAFewButAllRunTheLargestOnce) {
  Stage stage;
  stage.workloads = conversation;
  run_equal_layers(stage, [](int, std::size_t at, int) { return at == 1 ? 0.03 : 0.001; });
  EXPECT_EQ(count_of(stage, "w[0-9]+'"), 2 + 3);
  EXPECT_EQ(count_of(stage, "w[0-9]+'''"), 22);
  for (const Job& job : stage.jobs) {
    EXPECT_THAT(job.counted_others().at(0).samples.total_s, Each(0.03));
    EXPECT_GE(job.counted_others().at(1).samples.total_s.size(), 3);
    EXPECT_EQ(job.counted_others().at(0).peak_bytes, job.range.first == 10 ? 1500 : 1001);
    EXPECT_EQ(job.counted_others().at(1).peak_bytes, 1002);
  }
}

TEST(EqualLayers, SpendFurtherSamplesOnlyOnTheWorkloadThatIsUnsure) {
  Stage steady;
  Stage noisy;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same cases on every run
  steady.workloads = noisy.workloads = conversation;
  run_equal_layers(steady, [](auto&&...) { return 0.002; });
  run_equal_layers(noisy, [&](int, std::size_t at, int) {
    return 0.002 * (at == 2 ? std::uniform_real_distribution(0.7, 1.3)(random) : 1);
  });
  EXPECT_GT(count_of(noisy, "t[0-9]+''"), 3 * count_of(steady, "t[0-9]+''"));
  for (const char* others : {"t[0-9]+", "t[0-9]+'", "t[0-9]+'''"})
    EXPECT_EQ(count_of(noisy, others), count_of(steady, others));
}

TEST(EqualLayers, OneThatDiffersIsMeasuredByItselfWhateverTheDrift) {
  for (const std::size_t differs_at : {0, 1}) {
    Stage stage;
    stage.workloads = conversation;
    run_equal_layers(stage, [&](int layer, std::size_t at, int) {
      const double drift = 1 + 1e-4 * static_cast<double>(stage.passes.size());
      return 0.01 * drift * (layer == 7 && at == differs_at ? 1.4 : 1);
    });
    const auto time_of = [&](const Job& job) {
      return summarise(differs_at == 0 ? job.counted_samples().total_s
                                       : job.counted_others()[0].samples.total_s)
          .p50;
    };
    EXPECT_FALSE(stage.jobs[6].pooled.has_value());
    EXPECT_EQ(stage.jobs[7].pooled.value().pool.layers, 19);
    EXPECT_NEAR(time_of(stage.jobs[6]) / time_of(stage.jobs[7]), 1.4, 0.05);
    EXPECT_FALSE(stage.jobs[6].others.at(1).samples.empty());
  }
}

TEST(EqualLayers, ALongWarmUpCountsOnlyIfTheNextPassAgrees) {
  for (const double first_s : {1.02, 3.0}) {
    Stage stage;
    stage.workloads = conversation;
    std::set<int> begun;
    run_equal_layers(stage, [&](int layer, std::size_t at, int) {
      return at == 2 && begun.insert(layer).second ? first_s : 1;
    });
    EXPECT_EQ(std::ranges::count(stage.jobs[5].counted_others()[1].samples.total_s, first_s),
              first_s < 2 ? 1 : 0);
  }
}

TEST(EqualLayers, TwoLongWarmUpsOfOneBatchThatAgreeNeedNoMorePassesOnceTimeIsUp) {
  for (const double long_context_s : {1.02, 1.5}) {
    Stage stage;
    stage.settings.rule = {.max_time_s = 1e-3};
    stage.workloads = conversation;
    stage.workloads.push_back(Workload::decode(2, 640));
    stage.script = [&](const LayerRange& range, int /*pass*/, PassOutcome& outcome) {
      outcome.time.total_s = range.first == 1 ? 1e-5 : stage.workload == 4 ? long_context_s : 1;
    };
    stage.run(individual, {1, 2});
    EXPECT_EQ(count_of(stage, "t2''"), long_context_s < 1.1 ? 0 : 1);
    EXPECT_EQ(count_of(stage, "t1''"), 1);
    EXPECT_THAT(stage.jobs[1].others[3].samples.total_s, Each(long_context_s));
  }
}

TEST(EqualLayers, EndThoughOnlyALayerBesideThemIsLongAndTimeIsUp) {
  Stage stage;
  stage.workloads = conversation;
  stage.settings.rule.max_time_s = 0.01;
  run_equal_layers(stage, [](int layer, auto&&...) { return layer == 22 ? 0.12 : 0.03; });
  EXPECT_THAT(stage.jobs, Each(Field(&Job::state, State::done)));
}

TEST(EqualLayers, AlwaysEndWithEveryFinishedRowWholeWhateverTheNoiseAndFaults) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): the same cases on every run
  for (int trial = 0; trial < 60; ++trial) {
    Stage stage;
    stage.workloads = conversation;
    stage.settings.rule.sample_cap = static_cast<int>(5 + random() % 40);
    stage.settings.budget.most_workers = 1 + random() % 30;
    stage.settings.cache_bytes = random() % 1000;
    const double scale_s = std::pow(0.3, random() % 7);
    run_equal_layers(stage, [&](int layer, std::size_t, int pass) {
      if (pass > 1 && random() % 900 == 0) throw WorkerFailure("no");
      if (pass > 1 && random() % 900 == 0) throw PrimedFailure("gone");
      return scale_s * (layer == 22 ? 4 : 1 + layer % 3 * 0.1) *
             std::uniform_real_distribution(0.8, 1.2)(random);
    });
    for (const Job& job : stage.jobs) {
      if (job.state != State::done) continue;
      EXPECT_GE(job.samples.total_s.size(), 5);
      for (const Series& series : job.counted_others()) EXPECT_FALSE(series.samples.empty());
    }
  }
}

TEST(Sweep, ALayerThatIsLittleOfTheModelDoesNotKeepTheRoundsGoing) {
  Stage stage;
  stage.settings.rule = {.warmup_passes = 0};
  stage.script = [](const LayerRange& range, int pass, PassOutcome& outcome) {
    outcome.time.total_s = range.first == 1 ? 1 : 0.001 * (1 + pass % 2);
  };
  stage.run(individual, {1, 2});
  EXPECT_THAT(stage.jobs, Each(has_samples(testing::SizeIs(10))));
}

TEST(Sweep, NoisyComputeKeepsTheRoundsGoingThoughCopiesHideIt) {
  Stage stage;
  stage.settings.rule = {.warmup_passes = 0};
  stage.script = [](const LayerRange&, int pass, PassOutcome& outcome) {
    outcome.time = {1000, PassParts{.compute_s = 1.0 + pass % 2}};
  };
  stage.run(individual, {1, 1});
  EXPECT_EQ(stage.jobs[0].samples.compute_s.size(), 30);
}

TEST(Sweep, EachGroupHasTheTimeLimitToItself) {
  Stage stage;
  stage.settings = {.rule = {.warmup_passes = 0, .max_time_s = 8}, .budget = {.most_workers = 1}};
  stage.run(individual, {1, 2});
  EXPECT_THAT(stage.jobs, Each(has_samples(testing::SizeIs(8))));
}

TEST(Sweep, AReferenceLayerShowsTheDriftBetweenGroups) {
  for (const std::size_t most_workers : {1, 3}) {
    Stage stage;
    stage.settings.budget.most_workers = most_workers;
    double slowness = 1;
    stage.script = [&](const LayerRange& range, int, PassOutcome& outcome) {
      if (range.first == 4) slowness = 1.5;
      outcome.time.total_s = slowness * (range.first == 1 ? 1 : 10);
    };
    stage.run(individual, {1, 4});
    const Group first = stage.jobs[0].group.value();
    const Group last = stage.jobs[3].group.value();
    // Given the choice, it is not the unusually short layer.
    EXPECT_EQ(last.reference_layer, most_workers == 1 ? 1 : 2);
    EXPECT_EQ(last.number, most_workers == 1 ? 4 : 2);
    EXPECT_EQ(last.reference_s / first.reference_s, 1.5);
    EXPECT_THAT(stage.jobs, Each(has_samples(testing::SizeIs(2))));
  }
}

TEST(Sweep, GroupsOfRangesHaveAReferenceTooAndOneGroupHasNone) {
  Stage stage;
  stage.run({.cumulative = true}, {1, 3});
  EXPECT_FALSE(stage.jobs[0].group.has_value());
  stage.settings.budget.most_workers = 1;
  stage.run({.cumulative = true}, {1, 3});
  for (const Job& job : stage.jobs) EXPECT_EQ(job.group.value().reference_layer, 1);
}

TEST(Sweep, GroupsStayWithinTheDevicesBudgetWithAContextPerWorker) {
  Stage stage;
  stage.settings.budget.memory.device_bytes = 3500;
  stage.script = [](const LayerRange&, int, PassOutcome& outcome) {
    outcome.memory.footprint.device_bytes = 1100;
  };
  stage.run(individual, {1, 7});
  EXPECT_EQ(stage.most_alive, 3);
}

TEST(Sweep, ALayerThatRunsOutOfMemoryAmongOthersIsTriedAlone) {
  for (const int most_beside : {1, 0}) {
    Stage stage;
    stage.script = [&](const LayerRange& range, int, PassOutcome&) {
      if (range.first == 2 && stage.alive > most_beside) throw OutOfMemory("full");
    };
    stage.run(individual, {1, 2});
    EXPECT_EQ(stage.jobs[1].state, most_beside == 1 ? State::done : State::failed);
  }
}

TEST(Sweep, AlwaysEndsWithEveryJobSettledWhateverTheBudgetAndFaults) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same cases on every run
  for (int trial = 0; trial < 300; ++trial) {
    Stage stage;
    stage.settings.budget.memory.host_bytes = random() % 1500;
    stage.settings.budget.most_workers = 1 + random() % 8;
    stage.settings.rule.warmup_passes = static_cast<int>(random() % 3);
    stage.script = [&](const LayerRange&, int, PassOutcome& outcome) {
      outcome.memory.footprint.host_bytes += random() % 200;
      if (random() % 60 == 0) throw WorkerFailure("no");
      if (random() % 100 == 0) throw PrimedFailure("gone");
      if (random() % 60 == 0) throw OutOfMemory("full");
    };
    stage.run(all_modes, {1 + static_cast<int>(random() % 3), 6});
    EXPECT_LE(stage.most_alive, stage.settings.budget.most_workers);
    for (const Job& job : stage.jobs) {
      if (job.state == State::done) {
        EXPECT_EQ(job.samples.total_s.size(), 2);
      } else {
        EXPECT_THAT(job.state, testing::AnyOf(State::failed, State::blocked));
        EXPECT_FALSE(stage.failures.empty());
      }
    }
  }
}

}  // namespace
}  // namespace shardprof

#include "orchestrator/results/curves.hpp"

#include <gmock/gmock.h>

namespace shardprof {
namespace {

/// A layer that has been measured exactly, at the points that a profile chooses.
Curves measured(const Generation& generation, double (*seconds)(const Workload&), int window = 0,
                decltype(&workloads_of) points = workloads_of) {
  Curves curves{.kv_bytes_per_token = 100, .kv_window = window};
  for (const Workload& workload : points(generation)) {
    curves.points.emplace_back(workload, PassCost{.time_s = seconds(workload)});
  }
  return curves;
}

double attending_to_all(const Workload& workload) {
  const auto tokens = static_cast<double>(workload.batch * workload.tokens);
  return 500 + 20 * tokens + tokens * static_cast<double>(workload.context) / 8;
}

TEST(Curves, AreExactBetweenAndBeyondThePointsForAttention) {
  const Curves curves = measured({512, 128, 640, 12}, attending_to_all);
  for (const Workload& workload :
       {Workload::decode(6, 100), Workload::decode(11, 639), Workload::decode(40, 5000),
        Workload::prefill(100), Workload::prefill(384), Workload::prefill(4000)}) {
    EXPECT_NEAR(curves.at(workload).time_s / attending_to_all(workload), 1, 1e-9)
        << to_string(workload);
  }
}

TEST(Curves, RiseInStepsWhereAttentionTakesAPromptInTiles) {
  const auto tiled = [](const Workload& workload) {
    double seconds = 200 + static_cast<double>(workload.tokens);
    if (workload.tokens < 64) return seconds + 3 * static_cast<double>(workload.tokens);
    for (int query = 0; query < workload.tokens; query += 64) {
      for (int key = 0; key <= query; key += 64) seconds += 18;
    }
    return seconds;
  };
  for (const int prompt : {65, 70, 128, 190, 256}) {
    Curves curves = measured({prompt, 32, prompt + 32}, tiled, 0, joint_workloads_of);
    curves.prompt_tile = 64;
    for (const int tokens : {20, 50, 63, 64, 65, 129, 192, 193, 200, 256, 257, 1000}) {
      const Workload workload = Workload::prefill(tokens);
      EXPECT_NEAR(curves.at(workload).time_s / tiled(workload), 1, 1e-9) << prompt << " " << tokens;
    }
  }
}

TEST(Curves, TakeNoBendFromNoiseBetweenTwoPromptsThatAreClose) {
  const auto noisy = [](const Workload& workload) {
    return static_cast<double>(workload.tokens) * (workload.tokens == 190 ? 0.99 : 1);
  };
  const Curves curves = measured({190, 32, 222}, noisy, 0, joint_workloads_of);
  EXPECT_NEAR(curves.at(Workload::prefill(1000)).time_s, 1000, 1e-6);
}

TEST(Curves, WaitForTheThreadWithTheFullestShareOfOneUsersCache) {
  const auto on_two_threads = [](const Workload& workload) {
    const std::int64_t cache = (workload.context + 255) / 256 * 256;
    const std::int64_t read = workload.batch == 1 && cache >= 512 ? cache : workload.context;
    return 100 + static_cast<double>(workload.batch * read) / 2;
  };
  Curves curves = measured({256, 32, 288, 2}, on_two_threads, 0, joint_workloads_of);
  curves.micro_batch = 512;
  curves.divides_cache = true;
  for (const int batch : {1, 2}) {
    for (const int context : {100, 256, 257, 800, 1024, 1025, 3000}) {
      const Workload workload = Workload::decode(batch, context);
      EXPECT_NEAR(curves.at(workload).time_s / on_two_threads(workload), 1, 1e-9) << context;
    }
  }
}

TEST(Curves, StopGrowingAtTheWindow) {
  const auto windowed = [](const Workload& workload) {
    return 10 + static_cast<double>(workload.batch * std::min<std::int64_t>(workload.context, 100));
  };
  const Curves curves = measured({512, 128, 640}, windowed, 100);
  EXPECT_DOUBLE_EQ(curves.at(Workload::decode(6, 50)).time_s, 310);
  EXPECT_DOUBLE_EQ(curves.at(Workload::decode(6, 9000)).time_s, 610);
  EXPECT_EQ(curves.cache_bytes(3, 9000), 3 * 100 * 100);
}

TEST(Curves, DoNotTakeNoiseForASlope) {
  const auto noisy = [](const Workload& workload) { return workload.context == 640 ? 9.0 : 10.0; };
  Curves curves = measured({512, 128, 640}, noisy);
  EXPECT_EQ(curves.at(Workload::decode(1, 100'000)).time_s, 9);
  curves.kv_bytes_per_token = 0;
  EXPECT_EQ(curves.at(Workload::decode(1, 2)), curves.at(Workload::decode(1, 100'000)));
}

TEST(Workloads, AreDistinctAndCoverWhatWasAskedForAndNoLongerContext) {
  for (const Generation& generation : std::vector<Generation>{
           {1, 1, 2}, {2, 1, 3, 3}, {20, 32, 52}, {512, 128, 8192, 9}, {999, 1, 1000, 64}}) {
    const std::vector<Workload> workloads = workloads_of(generation);
    EXPECT_THAT(workloads, testing::Contains(Workload::prefill(generation.prompt)));
    for (const Workload& workload : workloads) {
      EXPECT_EQ(std::ranges::count(workloads, workload), 1);
      EXPECT_LE(workload.context, generation.context);
    }
    EXPECT_TRUE(std::ranges::any_of(workloads, [&](const Workload& one) {
      return one.batch >= generation.users && one.context == generation.context;
    })) << to_string(generation);
  }
}

}  // namespace
}  // namespace shardprof

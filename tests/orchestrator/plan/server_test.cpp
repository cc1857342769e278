#include <gmock/gmock.h>

#include "orchestrator/plan/server/load.hpp"

namespace shardprof {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::FieldsAre;

/// On each stage a pass takes 10 ms, and 1 ms more for each token.
Server toy_server(int stages, int sequences, std::int64_t cache_tokens = 1'000'000) {
  const auto pass = [=](const Workload& workload) {
    std::vector<double> seconds;
    for (int stage = 0; stage < stages; ++stage)
      seconds.insert(seconds.end(),
                     {0.01 + 0.001 * static_cast<double>(workload.batch * workload.tokens), 0});
    return seconds;
  };
  Server server{.sequences = sequences, .batch_tokens = 100};
  server.times = {pass, sequences, 1000, sequences};
  server.cache.groups = {{}};
  server.cache.pages = cache_tokens;
  return server;
}

auto is_answer(double first_s, double last_s) {
  return FieldsAre(DoubleNear(first_s, 1e-9), DoubleNear(last_s, 1e-9));
}

TEST(Batching, ALoneRequestTakesItsPromptAndThenAPassForEachToken) {
  EXPECT_THAT(serve(toy_server(2, 4), {{5, 50, 4}}),
              ElementsAre(is_answer(0.12, 0.12 + 3 * 0.022)));
}

TEST(Batching, ALongPromptGoesInChunksThatFollowEachOtherThroughTheStages) {
  // The chunks take 110 ms and 111 ms, and the second stage starts with the first.
  EXPECT_THAT(serve(toy_server(2, 4), {{0, 200, 1}}), ElementsAre(is_answer(0.332, 0.332)));
}

TEST(Batching, APromptJoinsTheNextTokenOfARunningAnswerOrGoesBeforeIt) {
  Server server = toy_server(1, 4);
  const std::vector<Request> requests{{0, 10, 3}, {0.015, 40, 1}};
  EXPECT_THAT(serve(server, requests),
              ElementsAre(is_answer(0.02, 0.081), is_answer(0.055, 0.055)));
  server.mixes = false;
  EXPECT_THAT(serve(server, requests),
              ElementsAre(is_answer(0.02, 0.092), is_answer(0.055, 0.055)));
}

TEST(Batching, WhenTheCacheFillsTheLaterRequestIsComputedAgain) {
  const std::vector<Request> requests{{0, 10, 20}, {0, 10, 20}};
  const std::vector<Answer> roomy = serve(toy_server(1, 4), requests);
  const std::vector<Answer> tight = serve(toy_server(1, 4, 40), requests);
  EXPECT_NEAR(roomy[1].last_s, roomy[1].first_s + 19 * 0.012, 1e-9);
  // Both hold 20 tokens after 10 passes. The first ends alone, and the second reads its 21 again.
  const double first_end_s = tight[0].first_s + 10 * 0.012 + 9 * 0.011;
  EXPECT_NEAR(tight[0].last_s, first_end_s, 1e-9);
  EXPECT_NEAR(tight[1].last_s, first_end_s + 0.031 + 8 * 0.011, 1e-9);
}

TEST(Batching, EveryRequestIsAnsweredHoweverTightTheCache) {
  std::vector<Request> requests;
  requests.reserve(300);
  for (int i = 0; i < 300; ++i) requests.push_back({0.05 * i, 1 + i * 37 % 150, 1 + i * 11 % 50});
  for (const int stages : {1, 2, 5}) {
    for (const bool mixes : {true, false}) {
      Server server = toy_server(stages, 16, 200);
      server.mixes = mixes;
      const std::vector<Answer> answers = serve(server, requests);
      for (std::size_t i = 0; i < requests.size(); ++i) {
        EXPECT_GE(answers[i].first_s, 0.011 * stages - 1e-9);
        EXPECT_GE(answers[i].last_s - answers[i].first_s,
                  (requests[i].gen - 1) * 0.011 * stages - 1e-9);
      }
    }
  }
}

TEST(Load, OneRequestAtATimeWaitsAsQueueingTheorySays) {
  constexpr double service_s = 0.1;
  constexpr double rate = 6;
  const RequestList list{{{0, 90, 1}}};
  const std::vector<Answer> answers = serve(toy_server(1, 1), list.arriving(rate, 50'000));
  double mean_s = 0;
  for (const Answer& one : answers) mean_s += one.first_s / static_cast<double>(answers.size());
  constexpr double busy = rate * service_s;  // This is an M/D/1 queue.
  EXPECT_NEAR(mean_s, service_s * (1 + busy / (2 * (1 - busy))), 0.005);
}

TEST(Load, TheHighestRateIsThatOfFullBatchesOrElseTheLastWithinTheLimits) {
  Load load;
  load.server = toy_server(1, 1);
  load.list = std::make_shared<RequestList>(RequestList{{{0, 90, 1}}});
  load.replicas = 3;
  EXPECT_NEAR(load.kept_up(), 30, 1e-6);
  load.most_ttft_s = 0.3;
  const double highest = load.highest_below(30);
  EXPECT_LE(load.at(highest).ttft_p99_s, 0.3);
  EXPECT_GT(load.at(1.01 * highest).ttft_p99_s, 0.3);
  load.most_ttft_s = 0.09;
  EXPECT_EQ(load.highest_below(30), 0);
}

}  // namespace
}  // namespace shardprof

#include <ATen/ops/ones.h>
#include <filesystem>
#include <gmock/gmock.h>
#include <torch/csrc/jit/api/module.h>
#include <unistd.h>

#include "worker/measure/passes.hpp"
#include "worker/runtimes/torchscript/torchscript.hpp"

namespace shardprof {
namespace {

class CountingShard final : public Shard {
 public:
  std::uint64_t weights = 1'000'000;
  bool side_effects = false;
  int passes = 0;

  c10::IValue forward(c10::IValue input) override {
    ++passes;
    return input;
  }
  std::uint64_t weights_bytes() const override { return weights; }
  void move_to(c10::Device /*device*/) override {}
  bool has_side_effects() const override { return side_effects; }
};

class LeadInTest : public testing::Test {
 public:
  LeadInTest() {
    torch::jit::Module layer("Layer");
    layer.define("def forward(self, x):\n  return x + 1\n");
    layer.save(path_);
  }
  ~LeadInTest() override { std::filesystem::remove(path_); }

  /// What ran ahead of a pass of that length.
  std::string runner(bool has_neighbours, double pass_s) {
    shard.passes = 0;
    const std::unique_ptr<Device> device = open_device("cpu");
    PassInputs inputs(publish_bundle(at::ones({2})));
    LeadIn lead_in(torchscript_runtime(), {.files = {{1, path_}}, .has_neighbours = has_neighbours},
                   shard, *device, inputs);
    const bool ran = lead_in.run({}, pass_s) > 0;
    EXPECT_EQ(ran, shard.passes > 0 || lead_in.has_twin());
    return std::string(shard.passes > 0 ? "itself" : "") + (lead_in.has_twin() ? "twin" : "");
  }

  CountingShard shard;

 private:
  std::string path_ =
      std::filesystem::temp_directory_path() / ("lead-in-" + std::to_string(::getpid()) + ".pt");
};

TEST_F(LeadInTest, LeavesTheWeightsOfAPartOfAModelOutOfTheCache) {
  EXPECT_EQ(runner(true, 0.001), "twin");
  EXPECT_EQ(runner(false, 0.001), "itself");
  shard.weights = 100;
  EXPECT_EQ(runner(true, 0.001), "itself");
}

TEST_F(LeadInTest, RunsNothingAheadOfALongPassOrOneWithSideEffects) {
  EXPECT_EQ(runner(true, 0.01), "");
  shard.side_effects = true;
  EXPECT_EQ(runner(true, 0.001), "");
}

}  // namespace
}  // namespace shardprof

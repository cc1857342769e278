#include "worker/runtimes/cuts/cuts.hpp"

#include <functional>
#include <gmock/gmock.h>

#include "common/error.hpp"

namespace shardprof {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Names = std::vector<std::string>;
using Value = std::size_t;

/// Records an outline as tracing would. Each operator takes the latest value unless told otherwise.
class Cuts : public testing::Test {
 protected:
  Value last() const { return outline_.flows.size() - 1; }

  Value op(const std::string& name, std::vector<Value> reads = {}, std::uint64_t size = 1) {
    if (reads.empty()) reads = {last()};
    for (const Value read : reads) outline_.flows[read].readers.push_back(outline_.steps.size());
    const bool works = name == "linear" || name == "conv" || name == "attention";
    const bool weighted =
        name == "linear" || name == "conv" || name == "norm" || name == "embedding";
    outline_.steps.push_back({name, works ? 1U : 0U, weighted, "", reads});
    outline_.flows.push_back({.from = outline_.steps.size(), .size = size});
    return last();
  }

  /// With `flat_`, only the body runs.
  Value call(const std::string& name, const std::string& type, const std::function<void()>& body) {
    if (flat_) {
      body();
      return last();
    }
    const std::string& owner = outline_.calls[current_].module;
    const std::string path = owner.empty() ? name : owner + "." + name;
    const std::size_t parent = std::exchange(current_, outline_.calls.size());
    outline_.modules.push_back(path);
    outline_.calls.push_back({path, typed_ ? type : "", parent, {outline_.steps.size(), 0}});
    body();
    outline_.calls[std::exchange(current_, parent)].span.end = outline_.steps.size();
    return last();
  }

  Value leaf(const std::string& name, const std::string& kind,
             const std::vector<Value>& reads = {}) {
    return call(name, kind, [&] { op(kind, reads); });
  }

  void attention(const std::string& name, Value x) {
    call(name, "Attention", [&] {
      op("attention",
         {leaf("q", "linear", {x}), leaf("k", "linear", {x}), leaf("v", "linear", {x})});
      leaf("out", "linear");
    });
  }

  void mlp(const std::string& name) {
    call(name, "Mlp", [&] {
      leaf("up", "linear");
      op("gelu");
      leaf("down", "linear");
    });
  }

  void residual(const std::function<void()>& body) {
    const Value x = last();
    body();
    op("add", {x, last()});
  }

  void transformer_parts(const std::string& prefix) {
    residual([&] { attention(prefix + "attn", leaf(prefix + "norm1", "norm")); });
    residual([&] {
      leaf(prefix + "norm2", "norm");
      mlp(prefix + "mlp");
    });
  }

  void transformer(const Names& blocks) {
    leaf("embed", "embedding");
    for (const std::string& block : blocks) call(block, "Block", [&] { transformer_parts(""); });
    leaf("norm", "norm");
    leaf("head", "linear");
  }

  void conv_block(const std::string& name) {
    call(name, "ConvBlock", [&] {
      residual([&] {
        leaf("conv1", "conv");
        leaf("bn", "norm");
        leaf("conv2", "conv");
      });
    });
  }

  /// Each layer as "name:kind", by the kind's first letter.
  Names layers(Granularity granularity = Granularity::block, const Names& at = {}) {
    Outline outline = outline_;
    outline.calls.front().span.end = outline.steps.size();
    outline.flows.back().readers.push_back(outline.steps.size());
    outline.calls = with_implied_calls(outline.calls);
    plan_ = choose_layers(outline, granularity, cut_at_names(outline, at));
    Names names;
    for (const PlannedLayer& layer : plan_.layers)
      names.push_back(layer.name + ":" + layer.kind[0]);
    return names;
  }

  Outline outline_ = {.calls = {{.type = "Net"}}, .flows = {{.size = 1}}};
  CutPlan plan_;
  bool flat_ = false;
  bool typed_ = true;

 private:
  std::size_t current_ = 0;
};

TEST_F(Cuts, GivesTheEmbeddingEachBlockAndTheHeadALayer) {
  transformer({"h.0", "h.1"});
  EXPECT_THAT(layers(), ElementsAre("embed:e", "h.0:b", "h.1:b", "norm:h"));
  EXPECT_THAT(plan_.layers.back().modules, ElementsAre("norm", "head"));
  EXPECT_THAT(layers(Granularity::sublayer),
              ElementsAre("embed:e", "h.0:b", "h.0.norm2:b", "h.1:b", "h.1.norm2:b", "norm:h"));
}

TEST_F(Cuts, NeedsNeitherListsNorClasses) {
  typed_ = false;
  transformer({"first", "second"});
  EXPECT_THAT(layers(), ElementsAre("embed:e", "first:b", "second:b", "norm:h"));
}

TEST_F(Cuts, FindsOneModuleCalledManyTimes) {
  transformer({"block", "block"});
  EXPECT_THAT(layers(), ElementsAre("embed:e", "block:b", "block:b", "norm:h"));
}

TEST_F(Cuts, FindsASingleBlockWithinAWrapper) {
  call("net", "Inner", [&] { transformer({"block"}); });
  EXPECT_THAT(layers(), ElementsAre("net.embed:e", "net.block:b", "net.norm:h"));
}

TEST_F(Cuts, FindsBlocksThatAreOnlyListsOfParts) {
  for (const char* prefix : {"layers.0.", "layers.1."}) transformer_parts(prefix);
  EXPECT_THAT(layers(), ElementsAre("layers.0:b", "layers.1:b"));
  EXPECT_EQ(outline_.steps[plan_.layers[1].begin - 1].op, "add");
}

TEST_F(Cuts, LooksIntoStagesAndLeavesGlueWithTheBlockBefore) {
  leaf("stem", "conv");
  for (const char* stage : {"low", "high"}) {
    call(stage, "Sequential", [&] {
      conv_block("0");
      conv_block("1");
    });
    leaf("pool", "pool");
  }
  EXPECT_THAT(layers(),
              ElementsAre("stem:e", "low.0:b", "low.1:b", "high.0:b", "high.1:b", "pool:h"));
  EXPECT_THAT(plan_.layers[2].modules, ElementsAre("low.1", "pool"));
  EXPECT_EQ(layers(Granularity::sublayer).at(2), "low.0.conv2:b");
}

TEST_F(Cuts, DoesNotTakeExpertsThatRunSideBySideForBlocks) {
  for (const char* block : {"h.0", "h.1"}) {
    call(block, "Block", [&] {
      const Value x = last();
      std::vector<Value> results;
      for (const char* expert : {"experts.0", "experts.1", "experts.2"}) {
        op("index", {x});
        mlp(expert);
        results.push_back(last());
      }
      op("cat", results);
    });
  }
  EXPECT_THAT(layers(), ElementsAre("h.0:b", "h.1:b"));
}

TEST_F(Cuts, CutsASequentialAtEveryChild) {
  leaf("0", "linear");
  leaf("1", "relu");
  leaf("2", "linear");
  EXPECT_THAT(layers(), ElementsAre("0:o", "1:o", "2:o"));
}

TEST_F(Cuts, FollowsAChainThatHasNoBlocks) {
  call("features", "Sequential", [&] {
    for (int i = 0; i < 6; ++i) leaf(std::to_string(i), i % 2 == 0 ? "conv" : "relu");
  });
  leaf("fc", "linear");
  EXPECT_THAT(layers(), ElementsAre("features.0:o", "features.2:o", "features.4:o", "fc:o"));
}

TEST_F(Cuts, FindsTheBlocksOfAFlatTransformer) {
  flat_ = true;
  transformer({"", ""});
  EXPECT_THAT(layers(), ElementsAre("embedding_1:e", "linear_1:b", "linear_7:b", "linear_13:h"));
  EXPECT_EQ(layers(Granularity::sublayer).size(), 6);
}

TEST_F(Cuts, AvoidsTheWidePlacesOfAFlatChain) {
  for (const std::uint64_t size : {64, 2, 64, 1}) op("linear", {}, size);
  EXPECT_THAT(layers(), ElementsAre("linear_1:o", "linear_3:o"));
}

TEST_F(Cuts, TakesNamedCutsAloneOrBesideTheAutomaticOnes) {
  transformer({"h.0", "h.1"});
  EXPECT_THAT(layers(Granularity::none, {"head"}), ElementsAre("embed:b", "head:h"));
  EXPECT_THAT(layers(Granularity::block, {"head"}),
              ElementsAre("embed:e", "h.0:b", "h.1:b", "norm:h", "head:h"));
  EXPECT_THAT([&] { layers(Granularity::none, {"mlp"}); },
              testing::ThrowsMessage<Error>(HasSubstr("names are h.0.mlp, h.1.mlp")));
}

TEST_F(Cuts, SkipsACutWithinABarrierAndSaysWhy) {
  transformer({"h.0", "h.1"});
  layers();
  EXPECT_THAT(plan_.warnings, IsEmpty());
  const std::size_t cut = plan_.layers[2].begin;
  outline_.barriers.push_back({cut - 1, cut, "a reason"});
  EXPECT_THAT(layers(), ElementsAre("embed:e", "h.0:b", "norm:h"));
  EXPECT_THAT(plan_.warnings, ElementsAre(HasSubstr("before h.1: a reason")));
}

}  // namespace
}  // namespace shardprof

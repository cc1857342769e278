#include "worker/runtimes/torchscript/split/split.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <filesystem>
#include <gmock/gmock.h>
#include <torch/csrc/jit/api/module.h>

#include "common/error.hpp"
#include "common/text.hpp"
#include "worker/runtimes/torchscript/script/script_file.hpp"
#include "worker/runtimes/torchscript/split/layer_files.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

namespace fs = std::filesystem;
namespace jit = torch::jit;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;
using testing::ThrowsMessage;
using Names = std::vector<std::string>;

constexpr std::int64_t width = 4;
constexpr std::uint64_t matrix_bytes = width * width * sizeof(float);
const TensorSpec row = {.dims = {Dim::batch(), {width}}};

/// `body` is the code of `forward` from its parameter list on.
jit::Module module_of(const std::string& body,
                      const std::vector<std::pair<std::string, c10::IValue>>& attributes = {}) {
  static int classes = 0;
  jit::Module module(c10::str("Net", classes++));
  module.register_attribute("training", c10::BoolType::get(), true);
  for (const auto& [name, value] : attributes) {
    module.register_attribute(name, c10::unshapedType(value.type()), value, value.isTensor());
  }
  if (!body.empty()) module.define("def forward" + body + "\n");
  return module;
}

c10::IValue child(const jit::Module& module) { return module._ivalue(); }

c10::IValue linear(const at::Tensor& weight = at::randn({width, width})) {
  return child(
      module_of("(self, x):\n  return torch.linear(x, self.weight)", {{"weight", weight}}));
}

jit::Module two_linears(const std::string& body) {
  return module_of(body, {{"a", linear()}, {"b", linear()}});
}

jit::Module sequence() {
  return two_linears("(self, x):\n  return self.b.forward(self.a.forward(x))");
}

Names names_of(const Manifest& manifest) {
  return c10::fmap(manifest.layers, [](const LayerInfo& layer) { return layer.name; });
}

Names shapes_of(const std::vector<TensorSpec>& specs) {
  return c10::fmap(specs, [](const TensorSpec& spec) {
    return join(spec.dims, ",", [](const Dim& dim) { return to_string(dim); });
  });
}

auto fails_with(const Names& parts) {
  return ThrowsMessage<Error>(testing::AllOfArray(c10::fmap(parts, [](const std::string& part) {
    return testing::Matcher<std::string>(HasSubstr(part));
  })));
}

class Split : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = fs::temp_directory_path() / "split-test-XXXXXX";
    ASSERT_NE(::mkdtemp(pattern.data()), nullptr);
    root_ = pattern;
  }
  void TearDown() override { fs::remove_all(root_); }

  fs::path model_path() const { return root_ / "model.pt"; }
  fs::path folder() const { return root_ / "layers"; }

  Manifest cut(const jit::Module& model, const Names& at = {},
               const std::vector<TensorSpec>& inputs = {row}, const std::string& notes = "") {
    model.save(model_path(), {{"shardprof.json", notes}});
    fs::remove_all(folder());
    fs::create_directory(folder());
    manifest_ = split_model({model_path(), folder(), inputs, at});
    return manifest_;
  }

  jit::Module layer(std::size_t index) const {
    return load_script(folder() / manifest_.layers.at(index).file, Weights::loaded);
  }

  void check(Manifest& manifest) const {
    const ModelInputs inputs =
        inputs_of(load_script(model_path(), Weights::loaded), "", {row}, {}, manifest.types.dtype);
    check_layers(model_path(), folder(), Weights::borrowed, inputs, {2, 3}, manifest);
  }

  Names arguments_of(std::size_t index) const {
    const auto& all = layer(index).get_method("forward").function().getSchema().arguments();
    return c10::fmap(c10::ArrayRef(all).slice(1),
                     [](const c10::Argument& argument) { return argument.type()->str(); });
  }

  Names weights_in(std::size_t index) const {
    Names names;
    for (const jit::NameValue& attribute : layer(index).named_attributes()) {
      if (attribute.value.isTensor()) names.push_back(attribute.name);
    }
    return names;
  }

  /// On an input and at a batch size that the splitter's own check has not used.
  void expect_chain_matches(const at::Tensor& input = at::randn({5, width})) const {
    jit::Module model = load_script(model_path(), Weights::loaded);
    model.eval();
    const std::vector<at::Tensor> expected = tensors_in(model.forward({input.clone()}));
    c10::IValue value = input.clone();
    for (std::size_t i = 0; i < manifest_.layers.size(); ++i) {
      value = layer(i).forward(value.isTuple() ? value.toTupleRef().elements().vec()
                                               : std::vector{value});
    }
    const std::vector<at::Tensor> actual = tensors_in(value);
    ASSERT_EQ(actual.size(), expected.size());
    for (std::size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(actual[i].allclose(expected[i], 1e-5, 1e-6)) << "output " << i;
    }
  }

 private:
  fs::path root_;
  Manifest manifest_;
};

TEST_F(Split, CutsAtTheChildrenOfALoneWrapperAndKeepsTrueNames) {
  const Manifest manifest =
      cut(module_of("(self, x):\n  return self.net.forward(x)", {{"net", child(sequence())}}));
  EXPECT_THAT(manifest.model_name, IsEmpty());
  EXPECT_EQ(manifest.types.dtype, "torch.float32");
  EXPECT_THAT(names_of(manifest), ElementsAre("net.a", "net.b"));
  EXPECT_EQ(manifest.layers[1].file, "layer_002.pt");
  EXPECT_EQ(manifest.layers[1].weights_bytes, matrix_bytes);
  EXPECT_THAT(manifest.layers[1].shared_weights, IsEmpty());
  EXPECT_THAT(weights_in(1), ElementsAre("net.b.weight"));
  expect_chain_matches();
}

TEST_F(Split, NamesMembersOfAContainerThatIsNeverCalled) {
  const jit::Module model = module_of(
      R"((self, x):
  return getattr(self.list, "1").forward(getattr(self.list, "0").forward(self.stem.forward(x))))",
      {{"stem", linear()}, {"list", child(module_of("", {{"0", linear()}, {"1", linear()}}))}});
  EXPECT_THAT(names_of(cut(model)), ElementsAre("stem", "list.0", "list.1"));
  EXPECT_THAT(names_of(cut(model, {"list"})), ElementsAre("stem", "list"));
}

TEST_F(Split, SendsTheNewestValueFirstAndCarriesASkipAcrossCuts) {
  const jit::Module model = module_of(R"((self, x):
  wide = self.up.forward(x)
  unused = torch.relu(wide)
  return self.down.forward(self.middle.forward(wide)) + x)",
                                      {{"up", linear(at::randn({8, width}))},
                                       {"middle", linear(at::randn({6, 8}))},
                                       {"down", linear(at::randn({width, 6}))}});
  const Manifest manifest = cut(model);
  EXPECT_THAT(shapes_of(manifest.layers[0].outputs), ElementsAre("batch,8", "batch,4"));
  EXPECT_THAT(shapes_of(manifest.layers[1].outputs), ElementsAre("batch,6", "batch,4"));
  EXPECT_EQ(manifest.layers[2].inputs, manifest.layers[1].outputs);
  expect_chain_matches();
}

TEST_F(Split, FindsTheDimensionsThatGrowWithTheBatch) {
  const Manifest manifest = cut(two_linears(R"((self, x):
  y = self.a.forward(x)
  rows, total = y.reshape([-1, 2]), y.sum(0)
  return self.b.forward(x), rows, total)"));
  EXPECT_THAT(shapes_of(manifest.layers[1].outputs), ElementsAre("batch,4", "2*batch,2", "4"));
}

TEST_F(Split, RecomputesSizesOfTensorsThatCrossAnyway) {
  cut(two_linears(R"((self, x):
  y = self.a.forward(x)
  rows = y.size(0) * 2
  return self.b.forward(y).view([rows, -1]))"));
  EXPECT_THAT(arguments_of(1), ElementsAre("Tensor"));
  expect_chain_matches();
}

TEST_F(Split, SendsASizeRatherThanATensorThatIsOtherwiseDead) {
  cut(two_linears("(self, x):\n  return self.b.forward(self.a.forward(x)).view([x.size(0), -1])"));
  EXPECT_THAT(arguments_of(1), testing::UnorderedElementsAre("Tensor", "int"));
  expect_chain_matches();
}

TEST_F(Split, RebuildsConstantsAndViewsOfWeights) {
  const Manifest manifest =
      cut(module_of(R"((self, x):
  table, turned = torch.arange(4) * 2, self.w.t()
  return self.b.forward(self.a.forward(x) + table) @ turned + table)",
                    {{"a", linear()}, {"b", linear()}, {"w", at::randn({4, 4})}}));
  EXPECT_THAT(arguments_of(1), ElementsAre("Tensor"));
  EXPECT_THAT(weights_in(0), ElementsAre("a.weight"));
  expect_chain_matches();
}

TEST_F(Split, FlattensTuples) {
  const jit::Module pair = module_of(R"((self, x):
  if bool(x.sum() > 0):
    result = (x + 1, (x * 2, 3))
  else:
    result = (x - 1, (x / 2, 4))
  return result)");
  const jit::Module merge =
      module_of("(self, p: Tuple[Tensor, Tuple[Tensor, int]]):\n  return p[0] * p[1][1], p[1]");
  cut(module_of("(self, x):\n  return self.merge.forward(self.pair.forward(x))",
                {{"pair", child(pair)}, {"merge", child(merge)}}));
  EXPECT_THAT(arguments_of(1), testing::UnorderedElementsAre("Tensor", "Tensor", "int"));
  expect_chain_matches();
}

TEST_F(Split, GivesATiedWeightOnePathInEveryLayer) {
  const at::Tensor tied = at::randn({width, width});
  const Manifest manifest =
      cut(module_of("(self, x):\n  return self.c.forward(self.b.forward(self.a.forward(x)))",
                    {{"a", linear(tied)}, {"b", linear()}, {"c", linear(tied)}}));
  EXPECT_THAT(manifest.layers[0].shared_weights, ElementsAre(Pair("a.weight", matrix_bytes)));
  EXPECT_THAT(manifest.layers[1].shared_weights, IsEmpty());
  EXPECT_EQ(manifest.layers[2].shared_weights, manifest.layers[0].shared_weights);
  EXPECT_THAT(weights_in(2), ElementsAre("a.weight"));
  expect_chain_matches();
}

TEST_F(Split, SharesWeightsThatAreTiedThroughOtherViews) {
  const at::Tensor all = at::randn({10, width});
  const auto tied = [&](const at::Tensor& first, const at::Tensor& second) {
    const Manifest manifest =
        cut(module_of("(self, x):\n  return self.b.forward(self.a.forward(x))",
                      {{"a", linear(first)}, {"b", linear(second)}}));
    expect_chain_matches();
    EXPECT_EQ(manifest.layers.at(0).shared_weights, manifest.layers.at(1).shared_weights);
    return manifest.layers[0].shared_weights;
  };
  const std::uint64_t row_bytes = matrix_bytes / width;
  EXPECT_THAT(tied(all, all.t()), ElementsAre(Pair("a.weight", 10 * row_bytes)));
  EXPECT_THAT(tied(all.slice(0, 3, 7), all), ElementsAre(Pair("b.weight", 10 * row_bytes)));
  EXPECT_THAT(tied(all.slice(0, 1, 5), all.slice(0, 3, 7).t()),
              ElementsAre(Pair(testing::_, 6 * row_bytes)));
}

TEST_F(Split, KeepsOnlyTheViewedPartOfALargerStorage) {
  const at::Tensor all = at::randn({100, width, width});
  const Manifest manifest = cut(module_of("(self, x):\n  return self.b.forward(self.a.forward(x))",
                                          {{"a", linear(all[3])}, {"b", linear(all[7])}}));
  EXPECT_THAT(manifest.layers, Each(AllOf(testing::Field(&LayerInfo::weights_bytes, matrix_bytes),
                                          testing::Field(&LayerInfo::shared_weights, IsEmpty()))));
  expect_chain_matches();
}

TEST_F(Split, TurnsTensorConstantsIntoBuffers) {
  const jit::Module model = module_of("(self, x):\n  return x + torch.ones([4])");
  const std::shared_ptr<jit::Graph> graph = model.get_method("forward").graph();
  jit::Node* add = graph->outputs()[0]->node();
  const jit::WithInsertPoint before(add);
  add->replaceInput(1, graph->insertConstant(at::arange(width, at::kFloat)));
  EXPECT_EQ(cut(model).layers.at(0).weights_bytes, width * sizeof(float));
  EXPECT_EQ(layer(0).buffers().size(), 1);
  expect_chain_matches();
}

TEST_F(Split, DecidesBranchesOnAttributesTrainingAndAbsentArguments) {
  const jit::Module inner = module_of(
      R"((self, x, mask: Optional[Tensor] = None):
  if self.training:
    self.steps += 1
  if mask is None and self.mode in ["fast", "slow"] and self.sizes[1] == 2:
    x = self.b.forward(self.a.forward(x))
  return x * self.steps)",
      {{"a", linear()},
       {"b", linear()},
       {"mode", "fast"},
       {"steps", 3},
       {"sizes", std::vector<std::int64_t>{1, 2}}});
  const Manifest manifest =
      cut(module_of("(self, x):\n  return self.net.forward(x)", {{"net", child(inner)}}));
  EXPECT_THAT(names_of(manifest), ElementsAre("net.a", "net.b"));
  expect_chain_matches();
}

TEST_F(Split, CutsBeforeEveryCallOfAModuleInALoop) {
  const Manifest manifest = cut(module_of(R"((self, x):
  for i in range(self.depth):
    x = self.block.forward(x) + i
  return x)",
                                          {{"block", linear()}, {"depth", 3}}),
                                {"block"});
  EXPECT_THAT(names_of(manifest), ElementsAre("block", "block", "block"));
  EXPECT_THAT(manifest.layers[2].shared_weights, ElementsAre(Pair("block.weight", matrix_bytes)));
  expect_chain_matches();
}

TEST_F(Split, KeepsABranchOnDataWhole) {
  const jit::Module model = module_of(R"((self, x):
  y = self.a.forward(x)
  if bool(x.sum() > 0):
    y = self.b.forward(y)
  return self.c.forward(y))",
                                      {{"a", linear()}, {"b", linear()}, {"c", linear()}});
  EXPECT_THAT([&] { cut(model, {"b"}); }, fails_with({"before b", "branch or loop"}));
  const Manifest manifest = cut(model);
  EXPECT_THAT(names_of(manifest), ElementsAre("a", "c"));
  EXPECT_THAT(manifest.warnings, ElementsAre(HasSubstr("before b: a branch or loop")));
  expect_chain_matches(at::randn({5, width}).abs());
  expect_chain_matches(-at::randn({5, width}).abs());
}

TEST_F(Split, KeepsWritesThroughViewsAndToListsAcrossACut) {
  cut(two_linears(R"((self, x):
  total, sizes = torch.zeros([4]), [1]
  y = self.a.forward(x)
  column = y.select(1, 0)
  total.add_(y.sum(0))
  sizes.append(2)
  z = self.b.forward(x)
  column.mul_(len(sizes))
  return y + z + total)"));
  expect_chain_matches();
}

TEST_F(Split, RefusesACutAcrossAnAttributeThatChanges) {
  const auto model = [](const std::string& change, const c10::IValue& state) {
    return module_of("(self, x):\n  x = self.b.forward(self.a.forward(x))\n  " + change +
                         "\n  return self.c.forward(x) + self.state",
                     {{"a", linear()}, {"b", linear()}, {"c", linear()}, {"state", state}});
  };
  for (const jit::Module& stateful :
       {model("self.state += 1", 0), model("self.state.add_(1)", at::zeros({width}))}) {
    EXPECT_THAT([&] { cut(stateful, {"c"}); }, fails_with({"before c", "attribute state"}));
    EXPECT_THAT(names_of(cut(stateful)), ElementsAre("a", "b"));
    expect_chain_matches();
  }
}

TEST_F(Split, DoesNotTakeAWeightInAListForState) {
  const Manifest manifest =
      cut(module_of(R"((self, x):
  kept = [self.a.forward(x @ torch.cat([self.w, self.w])[:4])]
  kept.append(x + 1)
  return self.b.forward(kept[0].relu_()) @ self.w)",
                    {{"a", linear()}, {"b", linear()}, {"w", at::randn({width, width})}}),
          {"b"});
  EXPECT_EQ(manifest.layers.size(), 2);
  expect_chain_matches();
}

TEST_F(Split, ChecksAModelThatDrawsRandomNumbers) {
  const Manifest manifest = cut(two_linears(R"((self, x):
  y = self.a.forward(x) + torch.rand_like(x)
  return self.b.forward(y) + torch.rand_like(y))"));
  EXPECT_EQ(manifest.layers.size(), 2);
}

TEST_F(Split, ExplainsNamesThatItCannotCutAt) {
  const jit::Module model =
      module_of("(self, x):\n  y = self.encoder.forward(x)\n  self.pooler.forward(y)\n  return y",
                {{"encoder", linear()}, {"pooler", linear()}, {"spare", linear()}});
  EXPECT_THAT([&] { cut(model, {"encodr"}); }, fails_with({"'encodr'", "names are encoder"}));
  EXPECT_THAT([&] { cut(model, {"spare"}); }, fails_with({"spare", "never calls"}));
  EXPECT_THAT([&] { cut(model, {"pooler"}); }, fails_with({"pooler", "output needs nothing"}));
}

TEST_F(Split, TakesWhatTheRequestLeavesOutFromTheExportNotes) {
  const jit::Module model = module_of(
      "(self, ids):\n  return self.b.forward(self.a.forward(torch.embedding(self.table, ids)))",
      {{"table", at::randn({9, width})}, {"a", linear()}, {"b", linear()}});
  const std::string notes = R"({"name": "org/net", "cuts": ["a"],
      "inputs": [{"name": "ids", "dtype": "torch.int64", "shape": [7], "limit": 9}]})";
  Manifest manifest = cut(model, {}, {}, notes);
  EXPECT_EQ(manifest.model_name, "org/net");
  EXPECT_EQ(manifest.layers.at(1).name, "a");
  EXPECT_THAT(manifest.layers[0].inputs,
              ElementsAre(TensorSpec{"ids", "torch.int64", {Dim::batch(), {7}}, 9}));

  manifest = cut(model, {"b"}, {{.dims = {Dim::batch(), {5}}}}, notes);
  EXPECT_EQ(manifest.layers.at(1).name, "b");
  EXPECT_THAT(manifest.layers[0].inputs,
              ElementsAre(TensorSpec{"ids", "torch.int64", {Dim::batch(), {5}}, 9}));

  EXPECT_THAT([&] { cut(model, {}, {}, "{"); }, fails_with({"shardprof.json", "export"}));
}

TEST_F(Split, LeavesShapesOutWithoutInputs) {
  const Manifest manifest = cut(sequence(), {}, {});
  EXPECT_THAT(manifest.layers, Each(AllOf(testing::Field(&LayerInfo::inputs, IsEmpty()),
                                          testing::Field(&LayerInfo::outputs, IsEmpty()))));
  expect_chain_matches();
}

TEST_F(Split, ReportsInputsThatTheModelRejects) {
  const std::vector<TensorSpec> too_wide = {{.dims = {Dim::batch(), {9}}}};
  EXPECT_THAT([&] { cut(sequence(), {}, too_wide); }, fails_with({"model.pt", "[2, 9]", "-s"}));
}

TEST_F(Split, TheCheckCatchesLayersThatDifferFromTheModel) {
  Manifest manifest = cut(sequence());
  sequence().save(model_path());
  EXPECT_THAT([&] { check(manifest); }, fails_with({"do not match", "off by up to"}));
}

TEST_F(Split, TheCheckComparesValuesThatAreNotTensors) {
  const auto model = [](const std::string& rest) {
    return module_of("(self, x):\n  return x, " + rest);
  };
  for (const char* other : {"[4], 0.5", "[3], 0.25", "[3, 3], 0.5"}) {
    Manifest manifest = cut(model("[3], 0.5"));
    model(other).save(model_path());
    EXPECT_THAT([&] { check(manifest); }, fails_with({"do not match"})) << other;
  }
}

TEST_F(Split, ListsModulesWithTheirCallsAndObstacles) {
  two_linears("(self, x):\n  return self.a.forward(self.a.forward(x))").save(model_path());
  EXPECT_THAT(list_modules({model_path()}).modules,
              ElementsAre(FieldsAre("", testing::_, 2 * matrix_bytes, 1, ""),
                          FieldsAre("a", testing::_, matrix_bytes, 2, ""),
                          FieldsAre("b", testing::_, matrix_bytes, 0, HasSubstr("never calls"))));
}

TEST_F(Split, ReportsAFullDisk) {
  module_of("(self, x):\n  return x + self.w", {{"w", at::zeros({100'000})}}).save(model_path());
  fs::create_directory(folder());
  fs::create_symlink("/dev/full", folder() / "layer_001.pt");
  const msg::Split request{.model = model_path(), .folder = folder()};
  EXPECT_THAT([&] { split_model(request); }, fails_with({"layer_001.pt", "No space left"}));
}

TEST_F(Split, WritesTheSameFilesEveryTime) {
  const jit::Module model = sequence();
  const auto hash = [&] {
    Hasher hasher;
    for (const LayerInfo& info : cut(model).layers) hash_script(folder() / info.file, hasher);
    return hasher.hex();
  };
  EXPECT_EQ(hash(), hash());
}

}  // namespace
}  // namespace shardprof

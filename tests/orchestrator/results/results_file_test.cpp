#include "orchestrator/results/results_file.hpp"

#include <cmath>
#include <cstring>
#include <gmock/gmock.h>
#include <random>

#include "orchestrator/base/yaml.hpp"
#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

std::string text_of(const Results& results) { return write_document(results_to_yaml(results)); }
std::string rewrite_results(const std::string& text) { return text_of(parse_results(text)); }
std::string rewrite_manifest(const std::string& text) {
  return manifest_text(parse_manifest(text));
}

/// Returns the file as it is written today, which changes only its version.
std::string as_rewritten(const char* name) {
  std::string text = read_file(name);
  return text.replace(text.find("format_version: 1") + std::strlen("format_version: "), 1, "2");
}

struct Fixture {
  const char* name;
  std::string (*rewrite)(const std::string&);
};
const std::array<Fixture, 2> fixtures{{{FIXTURES "/results-v1.yml", rewrite_results},
                                       {FIXTURES "/manifest-v1.yml", rewrite_manifest}}};

TEST(Fixtures, OpenWhole) {
  for (const auto& [name, rewrite] : fixtures)
    EXPECT_EQ(rewrite(read_file(name)), as_rewritten(name));
}

TEST(Fixtures, WithEveryOptionalPartOpenWhole) {
  const char* results = FIXTURES "/results-v1-explained.yml";
  EXPECT_EQ(rewrite_results(read_file(results)), as_rewritten(results));
  const char* manifest = FIXTURES "/manifest-v1-structure.yml";
  EXPECT_EQ(rewrite_manifest(read_file(manifest)), as_rewritten(manifest));
}

TEST(Fixtures, AFigureThatIsWorkedOutAnewMayBeAnything) {
  const std::string results = as_rewritten(FIXTURES "/results-v1-explained.yml");
  std::string edited = results;
  edited.insert(edited.find("gflops_per_s: ") + std::strlen("gflops_per_s: "), "about ");
  EXPECT_EQ(rewrite_results(edited), results);
}

TEST(Fixtures, CutAtAnyByteAreRefusedOrReadWhole) {
  for (const auto& [name, rewrite] : fixtures) {
    const std::string whole = read_file(name);
    for (std::size_t size = 0; size < whole.size(); ++size) {
      try {
        EXPECT_EQ(rewrite(whole.substr(0, size)), as_rewritten(name)) << size;
      } catch (const yaml::BadValue& error) {
        EXPECT_THAT(error.what(), testing::HasSubstr("damaged")) << size;
      }
    }
  }
}

class RandomResults {
 public:
  explicit RandomResults(unsigned seed) : random_(seed) {}

  Results make() {
    Results results{
        .model_name = text(), .dtype = "torch.float16", .batch_size = 1 + below(9), .layers = 6};
    results.other.set("note " + text(), yaml::text(text()));
    for (int layer = 1; layer <= results.layers; ++layer) {
      if (below(3) > 0) results.layer_rows[{layer, layer}] = row();
      if (below(3) == 0) results.range_rows[{1 + below(layer), layer}] = row();
      if (below(6) == 0) results.failures[{layer, layer}] = {text()};
    }
    return results;
  }

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }

  double quantity() { return std::ldexp(static_cast<double>(random_()), below(120) - 90); }

  std::string text() {
    static const std::vector<std::string> parts{
        "yes", "1.0", ": ", " #", "\n",     "\"",     "'",    "\\", "~", "null", "- ",  " ",
        "\t",  "[",   "}",  "&a", "*a",     "!",      "%",    "|",  ">", "\r",   "---", "\x7F",
        "层",  "é",   "😀", "e5", "\u2028", "\u0085", "\x01", "<<", "=", ",",    "?",   "0x1"};
    std::string text;
    for (int count = below(5); count > 0; --count) text += parts[random_() % parts.size()];
    return text;
  }

  std::vector<Shape> shapes() {
    std::vector<Shape> shapes(below(3));
    for (Shape& shape : shapes)
      std::generate_n(std::back_inserter(shape), below(4), std::ref(random_));
    return shapes;
  }

  Row row() {
    Row row{.name = text(),
            .shape_in = shapes(),
            .shape_out = shapes(),
            .memory_mb = quantity(),
            .complete = below(2) == 0,
            .weights_bytes = std::uint64_t{random_()} << below(30),
            .shared_weights = {{text(), random_()}},
            .bytes_in = random_(),
            .bytes_out = random_()};
    for (int count = 1 + below(5); count > 0; --count) row.samples.total_s.push_back(quantity());
    row.time_s = summarise(row.samples.total_s).p50;
    for (auto* seconds : {&row.compute_s, &row.copy_in_s, &row.copy_out_s, &row.load_s,
                          &row.first_pass_s, &row.launch_s, &row.device_s}) {
      if (below(2) == 0) *seconds = quantity();
    }
    for (auto* count :
         {&row.memory.peak_bytes, &row.memory.peak_rss_bytes, &row.memory.device_weights_bytes,
          &row.memory.device_peak_bytes, &row.warmup_passes, &row.memory.device_packed_bytes,
          &row.memory.device_reserved_bytes, &row.memory.device_library_bytes}) {
      if (below(2) == 0) *count = random_();
    }
    for (auto* list : {&row.samples.compute_s, &row.samples.copy_in_s, &row.samples.copy_out_s,
                       &row.samples.launch_s, &row.samples.device_s}) {
      list->resize(below(3), quantity());
    }
    if (below(2) == 0) row.group = {1 + below(9), 1 + below(6), quantity()};
    return row;
  }

  std::mt19937 random_;
};

auto fields_of(const Rows& rows) {
  const auto of_row = [](const LayerRange& range, const Row& row) {
    const Group group = row.group.value_or(Group{});
    return std::tuple(
        range, row.name, row.shape_in, row.shape_out, row.memory_mb, row.time_s, row.complete,
        row.weights_bytes, row.shared_weights, row.bytes_in, row.bytes_out, row.samples,
        row.compute_s, row.copy_in_s, row.copy_out_s, row.load_s, row.first_pass_s,
        row.memory.peak_bytes, row.memory.peak_rss_bytes, row.memory.device_weights_bytes,
        row.memory.device_peak_bytes, row.warmup_passes, row.launch_s, row.device_s,
        row.memory.device_packed_bytes, row.memory.device_reserved_bytes,
        row.memory.device_library_bytes, group.number, group.reference_layer, group.reference_s);
  };
  std::vector<decltype(of_row({}, {}))> fields;
  for (const auto& [range, row] : rows) fields.push_back(of_row(range, row));
  return fields;
}

TEST(ResultsFile, AnyResultsComeBackExactlyAsTheyWereWritten) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    const Results written = RandomResults(seed).make();
    const std::string text = text_of(written);
    SCOPED_TRACE(text);
    const Results read = parse_results(text);
    ASSERT_EQ(read.model_name, written.model_name);
    ASSERT_EQ(read.dtype, written.dtype);
    ASSERT_EQ(fields_of(read.layer_rows), fields_of(written.layer_rows));
    ASSERT_EQ(fields_of(read.range_rows), fields_of(written.range_rows));
    ASSERT_EQ(read.other.at(written.other.items[0].key).scalar, written.other.items[0].scalar);
    ASSERT_EQ(text_of(read), text);
  }
}

}  // namespace
}  // namespace shardprof

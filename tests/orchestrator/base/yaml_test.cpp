#include "orchestrator/base/yaml.hpp"

#include <gmock/gmock.h>

namespace shardprof::yaml {
namespace {

using testing::HasSubstr;

auto is_refused_with(const std::string& text) {
  return testing::ThrowsMessage<BadValue>(HasSubstr(text));
}

TEST(Yaml, FloatsAreSpelledAsYaml11NeedsThem) {
  EXPECT_EQ(emit(list_of(std::vector{1e-05, 1.5e-07, 2.0, 0.25, 1e20}, number)),
            "[1.0e-05, 1.5e-07, 2.0, 0.25, 1.0e+20]\n");
}

TEST(Yaml, TextThatLooksLikeSomethingElseIsQuoted) {
  EXPECT_EQ(emit(list_of(std::vector{"yes", "1.0", "a: b", "NULL", "", "vit.layers.0"}, text)),
            "[\"yes\", \"1.0\", \"a: b\", \"NULL\", \"\", vit.layers.0]\n");
}

TEST(Yaml, WhatIsReadIsWrittenWithTheSameTypes) {
  const std::string document = "1: yes\n\"2\": \"yes\"\nlist: [1.5, \"1.5\", ~]\n";
  EXPECT_EQ(emit(parse(document)), document);
}

TEST(Yaml, JsonsEscapesOfLongCharactersAreRead) {
  EXPECT_EQ(parse(R"({"a": "\ud83d\ude00 \\ud83d\\ude00"})").at("a").as_text(),
            "\U0001F600 \\ud83d\\ude00");
}

TEST(Yaml, SuchEscapesChangeNothingElse) {
  EXPECT_EQ(parse(R"({"a": "\uD83D\uDE00", "b": NaN} # note)").at("b").line, 1);
  EXPECT_THAT([] { parse(R"({"a": "\ud83d\ude00", "a": 1})"); }, is_refused_with("given twice"));
  EXPECT_THAT([] { parse(R"({"a": "\ud83d"})"); }, is_refused_with("invalid Unicode"));
}

TEST(Yaml, HalfOfAUtf16CharacterIsNoCarriageReturn) {
  const std::u16string document = u"\uFEFFa: \u010D\r\n";
  const std::string bytes(reinterpret_cast<const char*>(document.data()), 2 * document.size());
  EXPECT_EQ(parse(bytes).at("a").as_text(), "\u010D");
}

TEST(Yaml, AKeyThatEscapesMakeLongIsReadBack) {
  const std::string key(300, '\x01');
  Node root;
  root.set(key, integer(7));
  root.set("next", integer(8));
  EXPECT_EQ(parse(emit(root)).at(key).as_int(0), 7);
}

TEST(Yaml, StrayBytesAndHarmlessTabsAreRead) {
  EXPECT_EQ(emit(parse("# B\xFCro\n\t\na:\n  -\tx\n\t# note\nb: 1\t\n")), "a: [x]\nb: 1\n");
  EXPECT_EQ(parse("a: B\xFCro").at("a").as_path(), "B\xFCro");
  EXPECT_THAT([] { parse("a: B\xFCro").at("a").as_text(); }, is_refused_with("not UTF-8"));
}

TEST(Yaml, AliasesAreExpanded) {
  EXPECT_EQ(emit(parse("a: &x [1, 2]\nb: *x\n")), "a: [1, 2]\nb: [1, 2]\n");
}

TEST(Yaml, MergeKeysAreExpanded) {
  EXPECT_EQ(emit(parse("a: &x {p: 1, q: 2}\nb: {<<: *x, q: 3}\n").at("b")), "q: 3\np: 1\n");
}

TEST(Yaml, ADecimalCommaWithinBracesIsRefused) {
  EXPECT_THAT([] { parse("{layer: 1, time: 0,25}"); },
              is_refused_with("time must be a number with a decimal point, but found '0,25'"));
}

TEST(Yaml, ErrorsNameTheLineAndTheKey) {
  const Node root = parse("a: 1\ntime: 0,5\nmemory: .nan\nb: -1\n");
  EXPECT_THAT([&] { root.at("time").as_quantity(); },
              is_refused_with("line 2: time must be a number with a decimal point"));
  EXPECT_THAT([&] { root.at("memory").as_quantity(); },
              is_refused_with("line 3: memory must be a finite number"));
  EXPECT_THAT([&] { root.at("b").as_quantity(); }, is_refused_with("not negative"));
  EXPECT_THAT([] { parse("a: 1\na: 2\n"); }, is_refused_with("line 2: the key a is given twice"));
  EXPECT_THAT([] { parse("a:\n\tb: 2\n"); }, is_refused_with("not tabs"));
  EXPECT_THAT([] { parse("a: 1\n---\nb: 2\n"); }, is_refused_with("second document"));
}

TEST(Yaml, DocumentsPastTheLimitsAreRefused) {
  EXPECT_THAT([] { parse(std::string(100, '[') + std::string(100, ']')); },
              is_refused_with("nested more than 64 deep"));
  EXPECT_THAT([] { parse("a: &x [*x]"); }, is_refused_with("refers to itself"));
  std::string doubling = "k0: &k0 [0]\n";
  for (int i = 1; i < 40; ++i) {
    const std::string last = "*k" + std::to_string(i - 1);
    const std::string key = "k" + std::to_string(i);
    doubling.append(key).append(": &").append(key).append(" [").append(last);
    doubling.append(", ").append(last).append("]\n");
  }
  EXPECT_THAT([&] { parse(doubling); }, is_refused_with("aliases expand"));
}

}  // namespace
}  // namespace shardprof::yaml

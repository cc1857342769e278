#include "orchestrator/model/tokens.hpp"

#include <random>

#include "orchestrator/base/json.hpp"
#include "orchestrator/model/exporter.hpp"

namespace shardprof {
namespace {

std::int64_t vocabulary_of(const Manifest& decoder) {
  return decoder.layers.at(0).inputs.at(0).limit;
}

Json ask_tokenizer(const LayerFolder& decoder, const char* action, const std::string& given) {
  if (!fs::exists(decoder.path / tokenizer_name)) {
    throw Error(decoder.manifest.model_name + " came with no tokenizer; leave out --text");
  }
  return Json::parse(run_python("shardprof_export.tokens", {action, decoder.path, given}));
}

}  // namespace

msg::Tokens made_up_prompts(const Manifest& decoder, int users, int tokens) {
  const std::vector<std::int64_t>& special = decoder.decoder.value().special_ids;
  const std::int64_t vocabulary = vocabulary_of(decoder);
  // NOLINTNEXTLINE(bugprone-random-generator-seed): every run and every host must get the same
  std::mt19937_64 random;
  msg::Tokens prompts(users, decoder.decoder->prompt_start);
  for (std::vector<std::int64_t>& prompt : prompts) {
    while (std::ssize(prompt) < tokens) {
      const auto id = static_cast<std::int64_t>(random() % vocabulary);
      if (std::ssize(special) >= vocabulary || std::ranges::count(special, id) == 0)
        prompt.push_back(id);
    }
  }
  return prompts;
}

std::vector<std::int64_t> encode_text(const LayerFolder& decoder, const std::string& text,
                                      Spawner& spawner) {
  if (valid_utf8(text) != text) throw UsageError("--text is not UTF-8");
  auto ids = decoder.manifest.gguf
                 ? spawner.start()->ask(msg::EncodeText{decoder.file(1), text}).ids
                 : ask_tokenizer(decoder, "encode", text).get<std::vector<std::int64_t>>();
  if (ids.empty()) throw UsageError("--text has no tokens; give some words");
  if (std::ranges::max(ids) >= vocabulary_of(decoder.manifest)) {
    throw Error("the tokenizer gives ids that the model does not know; leave out --text");
  }
  const std::vector<std::int64_t>& start = decoder.manifest.decoder.value().prompt_start;
  ids.insert(ids.begin(), start.begin(), start.end());
  return ids;
}

std::string decode_ids(const LayerFolder& decoder, const std::vector<std::int64_t>& ids,
                       Spawner& spawner) {
  if (decoder.manifest.gguf) return spawner.start()->ask(msg::DecodeIds{decoder.file(1), ids}).text;
  return ask_tokenizer(decoder, "decode", Json(ids).dump()).get<std::string>();
}

}  // namespace shardprof

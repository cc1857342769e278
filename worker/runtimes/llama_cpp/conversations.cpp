#include "worker/runtimes/llama_cpp/conversations.hpp"

#include <numeric>

#include "common/llama_log.hpp"
#include "common/text.hpp"
#include "worker/runtimes/llama_cpp/gguf_file.hpp"
#include "worker/runtimes/llama_cpp/watch.hpp"

namespace shardprof::llama {
namespace {

std::int64_t likeliest(std::span<const float> logits) {
  return std::ranges::max_element(logits) - logits.begin();
}

Model load_with_tokenizer(const std::string& path) {
  Model model(GgufFile(path).path(), all_on(nullptr), Weights::absent);
  if (api::llama_vocab_type(api::llama_model_get_vocab(model.get())) == 0)
    throw Error(path + " has no tokenizer; leave out --text");
  return model;
}

}  // namespace

msg::WatchedPlan watch_plan(const msg::WatchPlan& request) {
  const GgufFile file(request.path);
  const Log log;
  std::optional<Allocations> allocations(std::in_place);
  const Model model(file.path(), request.flags, Weights::loaded);
  Context context(model, {});
  msg::WatchedPlan watched{.tensors = allocations->placed(), .compute_bytes = log.compute_bytes()};
  allocations.reset();
  for (const LoggedLayer& layer : logged_layers(log.text()))
    watched.layer_devices.push_back(name_of(find_device(layer.device)));

  Stops stops{.layers = file.blocks() + 2, .waits = true};
  // The blocks for drafting do not run, so a stage that ends among them ends before them.
  for (const int layer : request.stops)
    stops.after.insert(std::min(layer - 1, file.running_blocks()));
  for (const int layer : request.expert_stops) stops.around_experts.insert(layer - 1);
  const msg::Tokens& prompts = request.generate.prompts;
  // The first pass of each kind also reads the weights, and compiles kernels.
  context.read(0, prompts.at(0));
  context.step(std::span(prompts[0]).first(1));
  context.forget();
  std::vector<std::int64_t> latest;
  for (int user = 0; user < std::ssize(prompts); ++user) {
    watched.prompts.push_back(time_with_stops(stops, [&] { context.read(user, prompts[user]); }));
    latest.push_back(likeliest(context.logits(-1)));
  }
  for (int token = 1; token < request.generate.tokens; ++token) {
    watched.tokens.push_back(time_with_stops(stops, [&] { context.step(latest); }));
    for (int user = 0; user < std::ssize(prompts); ++user)
      latest[user] = likeliest(context.logits(user));
  }
  return watched;
}

// Devices and batches round quantised products differently, so that a near tie can go either way,
// and so can the choice of an expert. A fault would make nearly every token an unlikely one.
msg::Text check_tokens(const msg::CheckTokens& request) {
  constexpr float near_tie = 0.1;  // of the way from the best logit to the mean
  constexpr std::size_t at_once = 64;
  const auto& [path, prompts, answers] = request;
  // Weights that are not repacked are only mapped, so the model need not fit in memory.
  const Model model(GgufFile(path).path(), all_on(nullptr) + Flags{"--no-repack"}, Weights::loaded);
  const std::int64_t length = std::ssize(prompts.at(0)) + std::ssize(answers.at(0));
  Context context(model,
                  Room{1, in_whole_steps(length), settings().flash_attention != "off"}.flags());
  for (std::size_t user = 0; user < answers.size(); ++user) {
    const std::vector<std::int64_t>& answer = answers[user];
    std::size_t unlikely = 0;
    const auto check = [&](int index, std::int64_t token) {
      const std::span<const float> logits = context.logits(index);
      const float best = std::ranges::max(logits);
      const float mean =
          std::reduce(logits.begin(), logits.end()) / static_cast<float>(logits.size());
      unlikely += best - logits[token] <= near_tie * (best - mean) ? 0 : 1;
    };
    context.forget();
    context.read(0, prompts[user]);
    check(-1, answer[0]);
    for (std::size_t done = 1; done < answer.size(); done += at_once) {
      const std::size_t count = std::min(at_once, answer.size() - done);
      context.read(0, std::span(answer).subspan(done - 1, count), count);
      for (std::size_t i = 0; i < count; ++i) check(static_cast<int>(i), answer[done + i]);
    }
    if (4 * unlikely <= answer.size()) continue;
    return {std::to_string(unlikely) + " of user " + std::to_string(user + 1) + "'s " +
            std::to_string(answer.size()) + " are not among the likeliest on the CPU alone"};
  }
  return {};
}

msg::Ids encode_text(const msg::EncodeText& request) {
  const Model model = load_with_tokenizer(request.path);
  const auto encode = [&](std::vector<std::int32_t>& into) {
    return api::llama_tokenize(api::llama_model_get_vocab(model.get()), request.text.data(),
                               static_cast<int>(request.text.size()), into.data(),
                               static_cast<int>(into.size()), /*add_special=*/true,
                               /*parse_special=*/true);
  };
  std::vector<std::int32_t> ids;
  ids.resize(std::abs(encode(ids)));
  encode(ids);
  return {{ids.begin(), ids.end()}};
}

msg::Text decode_ids(const msg::DecodeIds& request) {
  const Model model = load_with_tokenizer(request.path);
  const std::vector<std::int32_t> ids(request.ids.begin(), request.ids.end());
  const auto decode = [&](std::string& into) {
    return api::llama_detokenize(api::llama_model_get_vocab(model.get()), ids.data(),
                                 static_cast<int>(ids.size()), into.data(),
                                 static_cast<int>(into.size()), /*remove_special=*/false,
                                 /*unparse_special=*/false);
  };
  std::string text;
  text.resize(std::abs(decode(text)));
  text.resize(decode(text));
  return {valid_utf8(text)};
}

}  // namespace shardprof::llama

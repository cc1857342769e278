#include "worker/runtimes/llama_cpp/conversations.hpp"

#include <cmath>
#include <numeric>

#include "common/text.hpp"
#include "worker/runtimes/llama_cpp/gguf_file.hpp"

namespace shardprof::llama {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

std::int64_t likeliest(std::span<const float> logits) {
  return std::ranges::max_element(logits) - logits.begin();
}

/// Runs a pass, which is a prompt's or not.
using Surround = std::function<void(bool is_prompt, const std::function<void()>& pass)>;

/// The prompts go one by one, and then all users' tokens in one batch. Adds to `times`.
msg::Tokens converse(Context& context, const msg::Tokens& prompts, int tokens,
                     msg::Generated& times, const Surround& surround) {
  context.forget();
  msg::Tokens answers(prompts.size());
  std::vector<std::int64_t> latest;
  Clock::time_point start = Clock::now();
  for (int user = 0; user < std::ssize(prompts); ++user) {
    surround(true, [&] { context.read(user, prompts[user]); });
    answers[user] = {latest.emplace_back(likeliest(context.logits(-1)))};
  }
  times.ttft_s.push_back(seconds_since(start));
  start = Clock::now();
  for (int token = 1; token < tokens; ++token) {
    surround(false, [&] { context.step(latest); });
    for (int user = 0; user < std::ssize(prompts); ++user)
      answers[user].push_back(latest[user] = likeliest(context.logits(user)));
  }
  if (tokens > 1) times.tpot_s.push_back(seconds_since(start) / (tokens - 1));
  return answers;
}

Room room_for(const msg::Generate& generate) {
  return {static_cast<int>(generate.prompts.size()), generate.context,
          settings().flash_attention != "off"};
}

/// As llama.cpp's own programs would run them: with no watch.
void time_conversations(llama_model& model, const msg::Stream& stream,
                        const std::vector<Device>& devices, std::vector<msg::Streamed>& stages) {
  const msg::Generate& generate = stream.generate.value();
  std::optional<Context> context;
  {
    const Log log;
    context.emplace(model, room_for(generate), nullptr, log);
    for (std::size_t i = 0; i < stages.size(); ++i)
      stages[i].compute_bytes = log.compute_bytes(devices[i]);
  }
  for (int run = 0; run < stream.warmups + stream.timed; ++run) {
    msg::Generated untimed;
    stages.back().generated.tokens =
        converse(*context, generate.prompts, stream.tokens_in(run),
                 run < stream.warmups ? untimed : stages.front().generated,
                 [](bool /*is_prompt*/, const auto& pass) { pass(); });
  }
}

/// Gives each stage what its device holds, and returns each layer's device.
std::vector<std::string> read_back(const std::vector<Usage>& usage,
                                   const std::vector<Device>& devices,
                                   std::vector<msg::Streamed>& stages) {
  std::set<const void*> counted;
  const auto count = [&](const ggml_tensor* tensor, std::uint64_t msg::Streamed::* figure) {
    const auto stage = std::ranges::find(devices, device_of(tensor->buffer));
    if (stage == devices.end() || !counted.insert(tensor).second) return;
    stages[stage - devices.begin()].*figure +=
        ggml_backend_buffer_get_alloc_size(tensor->buffer, tensor);
  };
  std::vector<std::string> names;
  for (const Usage& layer : usage) {
    for (const ggml_tensor* weight : layer.weights) count(weight, &msg::Streamed::weights_bytes);
    for (const ggml_tensor* cache : layer.cache) count(cache, &msg::Streamed::cache_bytes);
    for (const ggml_tensor* state : layer.state) count(state, &msg::Streamed::cache_bytes);
    const auto largest = std::ranges::max_element(layer.weights, {}, ggml_nbytes);
    names.push_back(largest == layer.weights.end() ? "" : name_of(device_of((*largest)->buffer)));
  }
  return names;
}

/// One more conversation, with a stop after each stage.
std::vector<std::string> watch_stages(llama_model& model, const GgufFile& file,
                                      const msg::RunPlan& request,
                                      const std::vector<Device>& devices,
                                      std::vector<msg::Streamed>& stages) {
  const msg::Generate& generate = request.stream.generate.value();
  const int head = file.running_blocks() + 1;
  std::vector<int> ends{file.blocks() + 1 -
                        std::reduce(request.layers.begin(), request.layers.end())};
  for (const int layers : request.layers) ends.push_back(ends.back() + layers);
  for (int& end : std::span(ends).first(ends.size() - 1)) end = std::min(end, head - 1);
  ends.back() = head;

  GraphWatch watch(file.running_blocks());
  Context context(model, room_for(generate), &watch, Log());
  std::vector<std::string> found =
      read_back(watch.observe([&] { context.step(std::span(generate.prompts.at(0)).first(1)); }),
                devices, stages);
  found.insert(found.end() - 1, file.blocks() - file.running_blocks(), "");
  msg::Generated untimed;
  converse(context, generate.prompts, generate.tokens, untimed, [&](bool is_prompt, auto& pass) {
    const std::vector<double>& seconds = watch.time({ends.begin(), ends.end()}, pass);
    for (std::size_t i = 0; i < stages.size(); ++i)
      (is_prompt ? stages[i].generated.prefill_s : stages[i].pass_s).push_back(seconds[ends[i]]);
  });
  return found;
}

/// Devices and batches round quantised products differently, so that a near tie can go either way,
/// and so can the choice of an expert. A fault would make nearly every token an unlikely one.
std::string compare_with_cpu(const GgufFile& file, const msg::Generate& generate,
                             const msg::Tokens& answers) {
  constexpr float near_tie = 0.1;  // of the way from the best logit to the mean
  constexpr std::size_t at_once = 64;
  const llama_model_ptr model = load_model(file.path(), {}, Weights::mapped, Log());
  const std::int64_t length = std::ssize(generate.prompts.at(0)) + generate.tokens;
  Context context(*model, {1, length, room_for(generate).flash_attention}, nullptr, Log());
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
    context.read(0, generate.prompts[user]);
    check(-1, answer[0]);
    for (std::size_t done = 1; done < answer.size(); done += at_once) {
      const std::size_t count = std::min(at_once, answer.size() - done);
      context.read(0, std::span(answer).subspan(done - 1, count), count);
      for (std::size_t i = 0; i < count; ++i) check(static_cast<int>(i), answer[done + i]);
    }
    if (4 * unlikely <= answer.size()) continue;
    return std::to_string(unlikely) + " of user " + std::to_string(user + 1) + "'s " +
           std::to_string(answer.size()) + " are not among the likeliest on the CPU alone";
  }
  return "";
}

llama_model_ptr load_with_tokenizer(const std::string& path) {
  llama_model_ptr model = load_model(GgufFile(path).path(), {}, Weights::absent, Log());
  if (llama_vocab_type(llama_model_get_vocab(model.get())) == LLAMA_VOCAB_TYPE_NONE)
    throw Error(path + " has no tokenizer; leave out --text");
  return model;
}

}  // namespace

msg::RanPlan run_plan(const msg::RunPlan& request) {
  const GgufFile file(request.path);
  Offload offload{{}, request.layers};
  std::ranges::transform(request.devices, std::back_inserter(offload.devices), find_device);
  std::vector<Device> devices = offload.devices;
  devices.insert(devices.begin(), nullptr);
  msg::RanPlan ran{std::vector<msg::Streamed>(devices.size())};
  {
    const llama_model_ptr model = load_model(file.path(), offload, Weights::loaded, Log());
    time_conversations(*model, request.stream, devices, ran.stages);
    ran.layer_devices = watch_stages(*model, file, request, devices, ran.stages);
  }
  ran.difference =
      compare_with_cpu(file, request.stream.generate.value(), ran.stages.back().generated.tokens);
  return ran;
}

msg::Ids encode_text(const msg::EncodeText& request) {
  const llama_model_ptr model = load_with_tokenizer(request.path);
  const auto encode = [&](std::vector<llama_token>& into) {
    return llama_tokenize(llama_model_get_vocab(model.get()), request.text.data(),
                          static_cast<int>(request.text.size()), into.data(),
                          static_cast<int>(into.size()), /*add_special=*/true,
                          /*parse_special=*/true);
  };
  std::vector<llama_token> ids;
  ids.resize(std::abs(encode(ids)));
  encode(ids);
  return {{ids.begin(), ids.end()}};
}

msg::Text decode_ids(const msg::DecodeIds& request) {
  const llama_model_ptr model = load_with_tokenizer(request.path);
  const std::vector<llama_token> ids(request.ids.begin(), request.ids.end());
  const auto decode = [&](std::string& into) {
    return llama_detokenize(llama_model_get_vocab(model.get()), ids.data(),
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

#include "worker/runtimes/llama_cpp/context.hpp"

namespace shardprof::llama {

Flags all_on(Device device) {
  if (device == nullptr) return {"--device", "none"};
  return {"--device", name_of(device), "-ngl", std::to_string(limits::layers)};
}

Flags Room::flags() const {
  LlamaSettings own = settings();
  own.micro_batch = micro_batch;
  return Flags{"-c",  std::to_string(context * users), "-np", std::to_string(users),
               "-fa", flash_attention ? "on" : "off",  "-t",  std::to_string(threads())} +
         llama_flags_for(own, /*states_all=*/true);
}

Context::Context(const Model& model, const Flags& flags)
    : context_(nullptr, [](api::Context* context) { api::llama_free(context); }),
      vocabulary_(model.vocabulary()) {
  const Log log;
  context_.reset(api::llama_init_from_model(model.get(), model.context_parameters(flags)));
  if (!context_) throw log.failure("llama.cpp cannot make room for the cache");
  lengths_.resize(api::llama_n_seq_max(context_.get()));
  use_threads(api::llama_n_threads(context_.get()), api::llama_n_threads_batch(context_.get()));
}

void Context::use_threads(int for_tokens, int for_prompts) {
  api::llama_set_n_threads(context_.get(), for_tokens, for_prompts);
  api::llama_attach_threadpool(context_.get(), thread_pool(for_tokens), thread_pool(for_prompts));
}

void Context::forget() {
  api::llama_memory_clear(api::llama_get_memory(context_.get()), /*data=*/false);
  std::ranges::fill(lengths_, 0);
}

void Context::read(int user, std::span<const std::int64_t> ids, std::size_t with_logits,
                   std::size_t at_once) {
  std::vector<Token> tokens;
  for (const std::int64_t id : ids)
    tokens.push_back({static_cast<int>(id), user, ids.size() - tokens.size() <= with_logits});
  if (at_once == 0) at_once = api::llama_n_batch(context_.get());
  for (std::size_t done = 0; done < tokens.size(); done += at_once)
    run(std::span(tokens).subspan(done, std::min(at_once, tokens.size() - done)));
  api::llama_synchronize(context_.get());
}

void Context::step(std::span<const std::int64_t> ids) {
  std::vector<Token> tokens;
  for (const std::int64_t id : ids)
    tokens.push_back({static_cast<int>(id), static_cast<int>(tokens.size()), true});
  run(tokens);
  api::llama_synchronize(context_.get());
}

void Context::run(std::span<Token> tokens) {
  const Log log;
  if ((api::llama_process.exists() ? process(tokens) : decode(tokens)) != 0)
    throw log.failure("llama.cpp cannot run " + subject());
}

int Context::process(std::span<Token> tokens) {
  api::Batch* batch = api::llama_batch_ext_init(context_.get());
  for (const Token& token : tokens) {
    const int index = api::llama_batch_ext_add_token(batch, token.user, token.id);
    std::array<std::int32_t, 4> position{};  // Some models have one for each axis of a picture.
    position.fill(lengths_[token.user]++);
    api::llama_batch_ext_set_pos(batch, index, position.data());
    api::llama_batch_ext_set_output_logits(batch, index, token.has_logits);
  }
  const int status = api::llama_process(context_.get(), api::decode_process, batch);
  api::llama_batch_ext_free(batch);
  return status;
}

int Context::decode(std::span<Token> tokens) {
  std::vector<std::int32_t> ids;
  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> ones(tokens.size(), 1);
  std::vector<std::int32_t*> users;
  std::vector<std::int8_t> has_logits;
  for (Token& token : tokens) {
    ids.push_back(token.id);
    positions.push_back(lengths_[token.user]++);
    users.push_back(&token.user);
    has_logits.push_back(token.has_logits ? 1 : 0);
  }
  return api::llama_decode(context_.get(),
                           {static_cast<int>(tokens.size()), ids.data(), nullptr, positions.data(),
                            ones.data(), users.data(), has_logits.data()});
}

std::span<const float> Context::logits(int index) const {
  return {api::llama_get_logits_ith(context_.get(), index), static_cast<std::size_t>(vocabulary_)};
}

}  // namespace shardprof::llama

#include "worker/runtimes/llama_cpp/model.hpp"

#include <charconv>
#include <numeric>

namespace shardprof::llama {

Offload Offload::all_on(Device device) {
  return device != nullptr ? Offload{{device}, {limits::layers}} : Offload{};
}

llama_model_ptr load_model(const std::string& path, Offload offload, Weights weights,
                           const Log& log) {
  if (offload.devices.size() > llama_max_devices())
    throw Error("llama.cpp takes at most " + std::to_string(llama_max_devices()) + " devices");
  std::vector<float> shares(offload.layers.begin(), offload.layers.end());
  shares.resize(llama_max_devices());
  offload.devices.push_back(nullptr);
  llama_model_params parameters = llama_model_default_params();
  parameters.devices = offload.devices.data();
  parameters.tensor_split = shares.data();
  parameters.n_gpu_layers = std::reduce(offload.layers.begin(), offload.layers.end());
  parameters.no_alloc = weights == Weights::absent;
  parameters.use_mmap = weights != Weights::absent;
  parameters.use_extra_bufts = weights != Weights::mapped;
  llama_model_ptr model(llama_model_load_from_file(path.c_str(), parameters));
  if (!model) throw log.failure("llama.cpp cannot load the model");
  return model;
}

int vocabulary_of(const llama_model& model) {
  return llama_vocab_n_tokens(llama_model_get_vocab(&model));
}

std::optional<int> index_in(std::string_view name, std::string_view prefix,
                            std::string_view suffix) {
  if (!name.starts_with(prefix)) return std::nullopt;
  int index = 0;
  const auto [end, error] =
      std::from_chars(name.data() + prefix.size(), name.data() + name.size(), index);
  const std::string_view rest = name.substr(end - name.data());
  const bool ends_well = suffix.empty() ? rest.empty() : rest.starts_with(suffix);
  return error == std::errc() && index >= 0 && ends_well ? std::optional(index) : std::nullopt;
}

// Watching

const std::vector<double>& GraphWatch::time(const std::set<int>& stops,
                                            const std::function<void()>& work) {
  stops_ = stops;
  std::ranges::fill(seconds_, 0);
  last_ = Clock::now();
  work();
  lap(head());
  stops_.clear();
  return seconds_;
}

void GraphWatch::skip(const std::function<void()>& work) {
  mode_ = Mode::skipping;
  work();
  mode_ = Mode::plain;
}

const std::vector<Usage>& GraphWatch::observe(const std::function<void()>& work) {
  std::ranges::fill(usage_, Usage{});
  current_ = 0;
  mode_ = Mode::observing;
  work();
  mode_ = Mode::plain;
  for (int block = 1; block < head(); ++block) {
    if (usage_[block].has_ended) continue;
    throw Error("llama.cpp's graph for this architecture does not mark where block " +
                std::to_string(block - 1) + " ends, so its layers cannot be timed apart");
  }
  return usage_;
}

std::optional<int> GraphWatch::layer_ended_by(const ggml_tensor& node) const {
  const std::string_view name = node.name;
  if (name == "embd") return 0;
  // Some architectures give the last block's output another name. The norm after it is small.
  if (name == "result_norm") return head() - 1;
  const std::optional<int> block = index_in(name, "l_out-");
  return block && *block + 1 < head() ? std::optional(*block + 1) : std::nullopt;
}

void GraphWatch::note_usage(const ggml_tensor& node) {
  for (ggml_tensor* source : node.src) {
    if (source == nullptr) continue;
    ggml_tensor* whole = source->view_src != nullptr ? source->view_src : source;
    const auto owner = [&](std::string_view prefix, std::string_view suffix = "") {
      const int layer = index_in(whole->name, prefix, suffix).value_or(head()) + 1;
      return layer < head() ? &usage_[layer] : nullptr;
    };
    for (const char* prefix : {"cache_k_l", "cache_v_l"}) {
      if (Usage* usage = owner(prefix)) usage->cache.insert(whole);
    }
    for (const char* prefix : {"cache_r_l", "cache_s_l"}) {
      if (Usage* usage = owner(prefix)) usage->state.insert(whole);
    }
    if (whole->buffer != nullptr &&
        ggml_backend_buffer_get_usage(whole->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS) {
      Usage* block = owner("blk.", ".");
      (block != nullptr ? *block : usage_[current_]).weights.insert(whole);
    }
  }
  if (const std::optional<int> layer = layer_ended_by(node)) {
    usage_[*layer].has_ended = true;
    current_ = *layer + 1;
  }
}

bool GraphWatch::stops_after(ggml_tensor& node) {
  // A graph is used again for the next token, so a node that was switched off keeps a mark.
  constexpr int switched_off = 1 << 30;
  const bool is_needed = (node.flags & (GGML_TENSOR_FLAG_COMPUTE | switched_off)) != 0;
  node.flags &= ~(GGML_TENSOR_FLAG_COMPUTE | switched_off);
  if (is_needed) node.flags |= mode_ == Mode::skipping ? switched_off : GGML_TENSOR_FLAG_COMPUTE;
  if (mode_ == Mode::observing) note_usage(node);
  return !stops_.empty() && stops_.contains(layer_ended_by(node).value_or(-1));
}

void GraphWatch::lap(int layer) {
  const Clock::time_point now = Clock::now();
  seconds_[layer] += std::chrono::duration<double>(now - std::exchange(last_, now)).count();
}

bool GraphWatch::on_node(ggml_tensor* node, bool is_asking, void* watch) {
  auto& self = *static_cast<GraphWatch*>(watch);
  if (is_asking) return self.stops_after(*node);
  // A server shows that it has finished only by answering the next question.
  if (float first = 0; device_of(node->buffer) != nullptr && ggml_nbytes(node) >= sizeof first)
    ggml_backend_tensor_get(node, &first, 0, sizeof first);
  self.lap(self.layer_ended_by(*node).value_or(0));
  return true;
}

// Running

Context::Context(llama_model& model, const Room& room, GraphWatch* watch, const Log& log)
    : vocabulary_(vocabulary_of(model)), lengths_(room.users) {
  llama_context_params parameters = llama_context_default_params();
  parameters.n_ctx = static_cast<std::uint32_t>(room.context * room.users);
  parameters.n_seq_max = room.users;
  parameters.n_ubatch = settings().micro_batch;
  parameters.n_batch = std::max(llama_batch_tokens, settings().micro_batch);
  parameters.n_threads = parameters.n_threads_batch = threads();
  parameters.flash_attn_type =
      room.flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  parameters.type_k = cache_type(settings().cache_type_k);
  parameters.type_v = cache_type(settings().cache_type_v);
  parameters.swa_full = false;  // as in llama.cpp's own programs
  parameters.cb_eval = watch != nullptr ? GraphWatch::on_node : nullptr;
  parameters.cb_eval_user_data = watch;
  context_.reset(llama_init_from_model(&model, parameters));
  if (!context_) throw log.failure("llama.cpp cannot make room for the cache");
  llama_attach_threadpool(context_.get(), thread_pool(), nullptr);
}

void Context::forget() {
  llama_memory_clear(llama_get_memory(context_.get()), /*data=*/false);
  std::ranges::fill(lengths_, 0);
}

void Context::read(int user, std::span<const std::int64_t> ids, std::size_t with_logits) {
  std::vector<Token> tokens;
  for (const std::int64_t id : ids)
    tokens.push_back({id, user, ids.size() - tokens.size() <= with_logits});
  const std::size_t at_once = llama_n_batch(context_.get());
  for (std::size_t done = 0; done < tokens.size(); done += at_once)
    run(std::span(tokens).subspan(done, std::min(at_once, tokens.size() - done)));
}

void Context::step(std::span<const std::int64_t> ids) {
  std::vector<Token> tokens;
  for (const std::int64_t id : ids) tokens.push_back({id, static_cast<int>(tokens.size()), true});
  run(tokens);
}

void Context::run(std::span<const Token> tokens) {
  llama_batch batch = llama_batch_init(static_cast<int>(tokens.size()), 0, 1);
  for (const Token& token : tokens) {
    const int at = batch.n_tokens++;
    batch.token[at] = static_cast<llama_token>(token.id);
    batch.pos[at] = lengths_[token.user]++;
    batch.n_seq_id[at] = 1;
    batch.seq_id[at][0] = token.user;
    batch.logits[at] = token.has_logits ? 1 : 0;
  }
  const Log log;
  const int status = llama_decode(context_.get(), batch);
  llama_batch_free(batch);
  if (status != 0) throw log.failure("llama.cpp cannot run the model");
  llama_synchronize(context_.get());
}

std::span<const float> Context::logits(int index) const {
  return {llama_get_logits_ith(context_.get(), index), static_cast<std::size_t>(vocabulary_)};
}

}  // namespace shardprof::llama

#include "worker/runtimes/llama_cpp/joint_job.hpp"

#include <cmath>
#include <numeric>

namespace shardprof::llama {
namespace {

/// What a layer takes that llama.cpp does not run.
constexpr double no_time_s = 1e-9;

/// Tokens that are skipped leave the cache as it is, and zeros would be quicker than real values.
void fill_with_noise(ggml_tensor& cache) {
  constexpr std::int64_t rows = 257;
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): runs must be alike
  std::uniform_real_distribution<float> draw(-1, 1);
  std::vector<float> values(rows * cache.ne[0]);
  std::ranges::generate(values, [&] { return draw(random); });
  std::vector<char> stored(rows * cache.nb[1]);
  ggml_quantize_chunk(cache.type, values.data(), stored.data(), 0, rows, cache.ne[0], nullptr);
  const std::size_t bytes = ggml_nbytes(&cache);
  for (std::size_t done = 0; done < bytes; done += stored.size())
    ggml_backend_tensor_set(&cache, stored.data(), done, std::min(stored.size(), bytes - done));
}

/// Between these a buffer's size is close to a straight line.
std::set<std::int64_t> contexts_to_size(std::int64_t positions,
                                        const std::vector<Workload>& workloads) {
  constexpr std::int64_t long_context = 1 << 15;
  std::set<std::int64_t> contexts;
  for (std::int64_t context = llama_cache_step; context < std::min(positions, long_context);
       context *= 2) {
    contexts.insert(context);
  }
  contexts.insert(in_whole_steps(std::clamp<std::int64_t>(positions, 1, 4 * long_context)));
  for (const Workload& workload : workloads) contexts.insert(in_whole_steps(workload.context));
  return contexts;
}

}  // namespace

JointJob::Kind JointJob::kind_of(const Workload& workload) {
  return {settings().flash_attention != "off" && !workload.without_flash, workload.batch > 1};
}

// NOLINTNEXTLINE(bugprone-random-generator-seed): runs must be alike
JointJob::JointJob(const msg::LoadTogether& request) : workloads_(request.workloads) {
  const GgufFile file(request.path);
  Device device = find_device(request.device);
  is_on_cpu_ = device == nullptr;
  loaded_.layers.resize(file.blocks() + 2, {.kv_bytes_per_token = 0});
  add_compute_buffers(file, device);

  std::vector<int> blocks(request.blocks.empty() ? file.running_blocks() : request.blocks.size());
  std::iota(blocks.begin(), blocks.end(), 0);
  std::ranges::transform(request.blocks, blocks.begin(), [](int layer) { return layer - 2; });
  layers_ = {0};
  for (const int block : blocks) layers_.push_back(block + 1);
  for (int layer = 0; layer < std::ssize(layers_); ++layer) stops_.insert(layer);
  layers_.push_back(file.blocks() + 1);

  const std::optional<ScratchFile> part =
      request.blocks.empty() ? std::nullopt
                             : std::optional(file.with_blocks(blocks, request.scratch));
  model_ = load_model(part ? part->path() : file.path(), Offload::all_on(device), Weights::loaded,
                      Log());
  watch_.emplace(static_cast<int>(blocks.size()));
  if (!is_on_cpu_) stop_s_ = measure_stop();
  make_contexts();
}

void JointJob::add_compute_buffers(const GgufFile& file, Device device) {
  const Offload offload = Offload::all_on(device);
  const llama_model_ptr whole = load_model(file.path(), offload, Weights::absent, Log());
  const ScratchFile outline = file.outline(vocabulary_of(*whole));
  const llama_model_ptr headless = load_model(outline.path(), offload, Weights::absent, Log());
  std::set<bool> variants;
  for (const Workload& workload : workloads_) variants.insert(workload.without_flash);
  for (const bool without_flash : variants) {
    for (const std::int64_t context :
         contexts_to_size(llama_model_n_ctx_train(whole.get()), workloads_)) {
      const auto bytes_of = [&](llama_model& model) {
        const Log log;
        const Context sized(model, {1, context, kind_of({.without_flash = without_flash}).first},
                            nullptr, log);
        return log.compute_bytes(device);
      };
      // The main host makes the mask and the hidden states, wherever the blocks are.
      const std::uint64_t inputs = sizeof(float) *
                                   std::min<std::int64_t>(settings().micro_batch, context) *
                                   (context + std::int64_t{2} * llama_model_n_embd(whole.get()));
      const std::uint64_t of_block = bytes_of(*headless);
      for (msg::Loaded& layer : loaded_.layers)
        layer.compute_buffers.push_back({context, of_block, without_flash});
      loaded_.layers.front().compute_buffers.back().bytes =
          is_on_cpu_ ? std::min(inputs, of_block) : inputs;
      loaded_.layers.back().compute_buffers.back().bytes = bytes_of(*whole);
    }
  }
}

void JointJob::make_contexts() {
  std::map<Kind, Room> rooms;
  for (const Workload& workload : workloads_) {
    Room& room = rooms[kind_of(workload)];
    room = {std::max(room.users, static_cast<int>(workload.batch)),
            std::max(room.context, in_whole_steps(workload.context)), kind_of(workload).first};
  }
  for (const auto& [kind, room] : rooms) {
    Context& context = contexts_.try_emplace(kind, *model_, room, &*watch_, Log()).first->second;
    const std::vector<Usage>& usage = watch_->observe([&] { context.step(made_up(1)); });
    for (std::size_t i = 0; i < usage.size(); ++i) {
      msg::Loaded& layer = loaded_.layers[layers_[i]];
      layer.kv_bytes_per_token = layer.state_bytes = 0;
      for (ggml_tensor* cache : usage[i].cache) {
        *layer.kv_bytes_per_token += cache->nb[1];
        fill_with_noise(*cache);
      }
      for (const ggml_tensor* state : usage[i].state)
        layer.state_bytes += ggml_nbytes(state) / room.users;
    }
  }
}

/// Each stop waits for the device, and keeps it from working ahead. 0 if noise could explain it.
double JointJob::measure_stop() {
  constexpr int warm_ups = 3;
  constexpr int pairs = 15;
  const Room room{1, llama_cache_step, kind_of(workloads_.at(0)).first};
  Context plain(*model_, room, nullptr, Log());
  Context watched(*model_, room, &*watch_, Log());
  const auto seconds_in = [&](Context& context) {
    const std::vector<double>& laps = watch_->time(stops_, [&] { context.step(made_up(1)); });
    return std::reduce(laps.begin(), laps.end());
  };
  std::vector<double> added_s;
  for (int pair = -warm_ups; pair < pairs; ++pair) {
    const double plain_s = seconds_in(plain);
    const double watched_s = seconds_in(watched);
    if (pair >= 0) added_s.push_back(watched_s - plain_s);
  }
  std::ranges::sort(added_s);
  return added_s[pairs / 4] > 0 ? added_s[pairs / 2] / static_cast<double>(stops_.size() - 1) : 0;
}

std::vector<std::int64_t> JointJob::made_up(std::int64_t count) {
  std::vector<std::int64_t> ids(count);
  std::ranges::generate(ids, [&] { return random_() % vocabulary_of(*model_); });
  return ids;
}

msg::PassedTogether JointJob::pass(const msg::PassTogether& request) {
  const Workload& workload = workloads_.at(request.workload);
  Context& context = contexts_.at(kind_of(workload));
  const std::vector<std::int64_t> ids = made_up(workload.batch * workload.tokens);
  const bool is_prompt = workload.kind == Workload::Kind::prefill;
  context.forget();
  // The token before builds the graph, which later ones use again.
  watch_->skip([&] {
    for (int user = 0; !is_prompt && user < workload.batch; ++user)
      context.read(user, made_up(std::max<std::int64_t>(workload.context - 2, 0)), 0);
    if (!is_prompt && workload.context > 1) context.step(made_up(workload.batch));
  });
  // A CPU has no kernels to compile, so a prompt's start warms it up as well as the whole would.
  constexpr std::size_t warming_tokens = 32;
  const std::size_t tokens = is_on_cpu_ && !request.timed ? warming_tokens : ids.size();
  const std::vector<double>& seconds = watch_->time(stops_, [&] {
    is_prompt ? context.read(0, std::span(ids).first(std::min(tokens, ids.size())))
              : context.step(ids);
  });

  const double micro_batches = std::ceil(static_cast<double>(ids.size()) / settings().micro_batch);
  msg::PassedTogether passed{std::vector(loaded_.layers.size(), no_time_s)};
  for (std::size_t i = 0; i < seconds.size(); ++i) {
    const bool is_block = i > 0 && i + 1 < seconds.size();
    passed.seconds[layers_[i]] =
        std::max(seconds[i] - (is_block ? micro_batches * stop_s_ : 0), no_time_s);
  }
  return passed;
}

}  // namespace shardprof::llama

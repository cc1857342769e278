#include "worker/runtimes/llama_cpp/joint_job.hpp"

#include <numeric>

#include "common/llama_log.hpp"

namespace shardprof::llama {
namespace {

/// What a layer takes that llama.cpp does not run.
constexpr double no_time_s = 1e-9;

/// Tokens that are skipped leave the cache as it is, and zeros would be quicker than real values.
void fill_with_noise(api::Tensor* cache, int type) {
  constexpr std::int64_t rows = 257;
  const std::int64_t width = api::ggml_nelements(cache) / api::ggml_nrows(cache);
  const std::size_t bytes = api::ggml_nbytes(cache);
  if (api::ggml_row_size(type, width) * api::ggml_nrows(cache) != bytes) return;
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): runs must be alike
  std::uniform_real_distribution<float> draw(-1, 1);
  std::vector<float> values(rows * width);
  std::ranges::generate(values, [&] { return draw(random); });
  std::vector<char> stored(rows * api::ggml_row_size(type, width));
  api::ggml_quantize_chunk(type, values.data(), stored.data(), 0, rows, width, nullptr);
  for (std::size_t done = 0; done < bytes; done += stored.size())
    api::ggml_backend_tensor_set(cache, stored.data(), done, std::min(stored.size(), bytes - done));
}

double sum_of(const Laps& laps) { return std::reduce(laps.seconds.begin(), laps.seconds.end()); }

/// The first few samples only warm up.
double median_of(const std::function<double()>& sample) {
  constexpr int warm_ups = 2;
  constexpr int count = 21;
  std::vector<double> all(warm_ups + count);
  std::ranges::generate(all, sample);
  std::sort(all.begin() + warm_ups, all.end());
  return all[warm_ups + count / 2];
}

double median_seconds(const Work& work) {
  return median_of([&] { return time_plainly(work); });
}

/// llama.cpp knows some models by their depth, and so could take a part for another model.
bool is_faithful(const GgufFile& file, const ScratchFile& part, const std::vector<int>& blocks) {
  const auto layers_of = [](const std::string& path) {
    const Log log;
    const Model model(path, all_on(nullptr), Weights::absent);
    return logged_layers(log.text());
  };
  const std::vector<LoggedLayer> whole = layers_of(file.path());
  try {
    const std::vector<LoggedLayer> own = layers_of(part.path());
    return std::ranges::equal(std::span(own).first(blocks.size()), blocks, {},
                              &LoggedLayer::has_window,
                              [&](int block) { return whole.at(block).has_window; });
  } catch (const Error&) {
    return false;
  }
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
  loaded_.layers.resize(file.blocks() + 2, {.kv_bytes_per_token = 0});
  if (!request.is_trial) add_compute_buffers(file, device);
  load(file, request, device);
  stops_ = Stops::everywhere(static_cast<int>(layers_.size()), device != nullptr);
  api::Tensor* largest =
      make_contexts(std::max(request.largest_micro_batch, settings().micro_batch));
  if (device != nullptr && request.is_trial) loaded_.device = measure_device(device, largest);
}

void JointJob::load(const GgufFile& file, const msg::LoadTogether& request, Device device) {
  std::vector<int> blocks(request.blocks.size());
  std::ranges::transform(request.blocks, blocks.begin(), [](int layer) { return layer - 2; });
  if (!blocks.empty() && file.has_own_caches()) part_ = file.with_blocks(blocks, request.scratch);
  if (part_ && !is_faithful(file, *part_, blocks)) part_.reset();
  if (!part_ && !blocks.empty() && !request.whole_fits) {
    throw Error(std::string(file.has_own_caches() ? "llama.cpp knows the model by its depth"
                                                  : "the model's blocks share their caches") +
                ", so it can only be measured whole; give a memory budget that holds it");
  }
  if (!part_) {
    blocks.resize(file.blocks());
    std::iota(blocks.begin(), blocks.end(), 0);
    if (file.is_header_only()) part_ = file.with_all_blocks(request.scratch);
  }
  layers_ = {0};
  for (const int block : blocks) layers_.push_back(block + 1);
  layers_.push_back(file.blocks() + 1);
  const Allocations weights;
  model_.emplace(part_ ? part_->path() : file.path(),
                 all_on(device) + (request.repacks ? Flags{} : Flags{"--no-repack"}),
                 Weights::loaded);
  loaded_.is_repacked = weights.are_repacked();
}

// These are upper bounds. One can be twice too high for a device without the first block, and is
// too high for a context that is shorter than the micro-batch.
void JointJob::add_compute_buffers(const GgufFile& file, Device device) {
  const Model whole(file.path(), all_on(device), Weights::absent);
  const ScratchFile outline = file.outline(whole.vocabulary());
  const Model headless(outline.path(), all_on(device), Weights::absent);
  std::set<bool> variants;
  for (const Workload& workload : workloads_) variants.insert(workload.without_flash);
  for (const bool without_flash : variants) {
    for (const std::int64_t context :
         contexts_to_size(api::llama_model_n_ctx_train(whole.get()), workloads_)) {
      const auto bytes_of = [&](const Model& model) {
        const Log log;
        const Context sized(
            model, Room{1, context, kind_of({.without_flash = without_flash}).first}.flags());
        return log.compute_bytes()[name_of(device)];
      };
      // The main host makes the mask and the hidden states, wherever the blocks are.
      const std::uint64_t inputs =
          sizeof(float) * std::min<std::int64_t>(settings().micro_batch, context) *
          (context + std::int64_t{2} * api::llama_model_n_embd(whole.get()));
      const std::uint64_t of_block = bytes_of(headless);
      for (msg::Loaded& layer : loaded_.layers)
        layer.compute_buffers.push_back({context, of_block, without_flash});
      loaded_.layers.front().compute_buffers.back().bytes =
          device == nullptr ? std::min(inputs, of_block) : inputs;
      loaded_.layers.back().compute_buffers.back().bytes = bytes_of(whole);
    }
  }
}

api::Tensor* JointJob::make_contexts(int micro_batch) {
  std::map<Kind, Room> rooms;
  for (const Workload& workload : workloads_) {
    Room& room = rooms[kind_of(workload)];
    room = {std::max(room.users, static_cast<int>(workload.batch)),
            std::max(room.context, in_whole_steps(workload.context)), kind_of(workload).first,
            micro_batch};
  }
  api::Tensor* largest = nullptr;
  for (const auto& [kind, room] : rooms) {
    const Allocations caches;
    contexts_.try_emplace(kind, *model_, room.flags());
    for (msg::Loaded& layer : loaded_.layers) layer.kv_bytes_per_token = layer.state_bytes = 0;
    for (const auto& [tensor, buffer_type] : caches.tensors) {
      const std::optional<CacheTensor> cache = CacheTensor::of(tensor);
      const std::size_t bytes = api::ggml_nbytes(tensor);
      if (!cache || cache->kind == CacheTensor::Kind::constant || bytes == 0) continue;
      if (largest == nullptr || bytes > api::ggml_nbytes(largest)) largest = tensor;
      msg::Loaded& layer = loaded_.layers[layers_.at(cache->block + 1)];
      if (cache->kind == CacheTensor::Kind::state) {
        layer.state_bytes += bytes / room.users;
        continue;
      }
      *layer.kv_bytes_per_token += bytes / api::ggml_nrows(tensor);
      fill_with_noise(tensor,
                      cache_type(cache->kind == CacheTensor::Kind::keys ? settings().cache_type_k
                                                                        : settings().cache_type_v));
    }
  }
  if (largest == nullptr)
    throw Error("this llama.cpp cannot measure " + subject() + ", as no cache of it was found");
  return largest;
}

LlamaDevice JointJob::measure_device(Device device, api::Tensor* largest) {
  constexpr std::size_t most_bytes = 16 << 20;
  std::vector<char> values(std::min(api::ggml_nbytes(largest), most_bytes));
  api::ggml_backend_tensor_get(largest, values.data(), 0, values.size());
  const Work round_trip = [&] { api::ggml_backend_tensor_get(largest, values.data(), 0, 1); };
  const double trip_s = median_seconds(round_trip);
  const double copy_s = median_seconds([&] {
    api::ggml_backend_tensor_set(largest, values.data(), 0, values.size());
    round_trip();
  });

  Context& context = contexts_.begin()->second;
  context.forget();
  const Work prompt = [&] { context.read(0, made_up(llama_lent_tokens)); };
  return {.latency_s = trip_s / 2,
          .bytes_per_s = static_cast<double>(values.size()) / std::max(copy_s - trip_s, copy_s / 2),
          .detour_s = measure_detour(device),
          .is_lent = would_take_products(device, prompt),
          .overlaps = api::ggml_backend_event_new(device) != nullptr,
          .has_host_buffer = api::ggml_backend_dev_host_buffer_type(device) != nullptr};
}

// A second copy of the model has one small weight of each block on the CPU. That sends a token on
// the same detours as experts there would, with next to nothing to compute.
double JointJob::measure_detour(Device device) {
  std::optional<Model> divided;
  std::ptrdiff_t detours = 0;
  try {
    const Allocations weights;
    divided.emplace(model_->path(), all_on(device) + Flags{"-ot", "attn_norm.weight=CPU"},
                    Weights::loaded);
    detours = std::ranges::count_if(weights.placed(), [](const msg::PlacedTensor& tensor) {
      return tensor.name.ends_with("attn_norm.weight");
    });
  } catch (const Error&) {
    return 0;  // The device has no room for it, and a plan counts only the link's latency.
  }
  const Flags room = Room{1, llama_cache_step, kind_of({}).first}.flags();
  Context with(*divided, room);
  Context without(*model_, room);
  const auto token_s = [&](Context& context) {
    context.step(made_up(1));
    return time_plainly([&] { context.step(made_up(1)); });
  };
  const double added_s = median_of([&] { return token_s(with) - token_s(without); });
  return detours > 0 ? std::max(added_s, 0.0) / static_cast<double>(detours) : 0;
}

std::vector<std::int64_t> JointJob::made_up(std::int64_t count) {
  std::vector<std::int64_t> ids(count);
  std::ranges::generate(ids, [&] { return random_() % model_->vocabulary(); });
  return ids;
}

void JointJob::fill_cache(Context& context, std::int64_t users, std::int64_t tokens) {
  context.forget();
  if (tokens <= 0) return;
  skip([&] {
    for (int user = 0; user < users; ++user) context.read(user, made_up(tokens - 1), 0);
    context.step(made_up(users));
  });
}

std::pair<Laps, double> JointJob::time_token(Context& context, std::int64_t users,
                                             std::int64_t length) {
  const Work token = [&] { context.step(made_up(users)); };
  // A device keeps the graph of the token before, which it cannot do with one that was stopped.
  const int plain_tokens = stops_.waits ? 2 : 1;
  fill_cache(context, users, length - 1 - plain_tokens);
  const Laps laps = time_with_stops(stops_, token);
  if (plain_tokens > 1) token();
  return {laps, time_plainly(token)};
}

msg::PassedTogether JointJob::pass(const msg::PassTogether& request) {
  const Workload& workload = workloads_.at(request.workload);
  Context& context = contexts_.at(kind_of(workload));
  const int count = request.threads > 0 ? request.threads : threads();
  context.use_threads(count, count);
  Laps laps;
  double scale = 1;
  if (workload.kind == Workload::Kind::prefill) {
    // A CPU has no kernels to compile, so a prompt's start warms it up, once its memory is mapped.
    constexpr std::int64_t warming_tokens = 32;
    const bool is_whole = stops_.waits || request.timed;
    if (!is_whole) {
      context.forget();
      map_memory_of([&] { context.read(0, made_up(workload.tokens), 1, request.micro_batch); });
    }
    const std::vector<std::int64_t> ids =
        made_up(is_whole ? workload.tokens : std::min(workload.tokens, warming_tokens));
    context.forget();
    laps = time_with_stops(stops_, [&] { context.read(0, ids, 1, request.micro_batch); });
  } else {
    // The stops cost a token too much to go by its laps, which only divide a plain one's time.
    double plain_s = 0;
    std::tie(laps, plain_s) = time_token(context, workload.batch, workload.context);
    scale = plain_s / sum_of(laps);
  }
  msg::PassedTogether passed{std::vector(loaded_.layers.size(), no_time_s),
                             std::vector(loaded_.layers.size(), 0.0)};
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    passed.seconds[layers_[i]] = std::max(scale * laps.seconds[i], no_time_s);
    passed.experts_s[layers_[i]] = scale * laps.experts_s[i];
  }
  return passed;
}

}  // namespace shardprof::llama

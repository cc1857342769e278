#include "worker/runtimes/eager/eager.hpp"

#include <ATen/core/dispatch/Dispatcher.h>
#include <array>
#include <chrono>
#include <nlohmann/json.hpp>

#include "common/array_file.hpp"
#include "worker/device/host_memory.hpp"
#include "worker/runtimes/aoti/aoti.hpp"
#include "worker/runtimes/aoti/package_file.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

using nlohmann::json;
using Tensors = std::vector<at::Tensor>;
using Time = std::chrono::steady_clock::time_point;

constexpr std::string_view passes_record = "shardprof/passes.json";

/// The two latest marks, the older one first.
std::array<Time, 2> marks;

std::optional<c10::OperatorHandle> find_python() {
  return c10::Dispatcher::singleton().findSchema({"shardprof::python", ""});
}

/// The request has a method's name, a shard's number, and the method's other arguments.
Tensors call_python(const json& request, Tensors tensors = {}) {
  const std::optional<c10::OperatorHandle> python = find_python();
  if (!python) throw Error("these layers run in Python, and this worker has none");
  torch::jit::Stack stack{request.dump(-1, ' ', true, json::error_handler_t::replace),
                          std::move(tensors)};
  python->callBoxed(stack);
  if (const std::string& failure = stack.at(0).toStringRef(); !failure.empty())
    throw Error(failure);
  return stack.at(1).toTensorVector();
}

c10::IValue as_value(Tensors tensors) {
  if (tensors.size() == 1) return std::move(tensors[0]);
  return c10::ivalue::Tuple::create(std::vector<c10::IValue>(tensors.begin(), tensors.end()));
}

/// The library's own cache, which Python holds. It grows with the conversation, so none of it is
/// set aside, and a profile makes it up anew for each pass.
class LibraryCache final : public KvCache {
 public:
  explicit LibraryCache(int shard) : shard_(shard) { avoid_cudnn_attention(); }

  void reserve(const std::vector<Workload>& /*workloads*/, c10::Device /*device*/) override {}
  void arrange(const Workload& workload) override { arranged_ = workload; }
  void seek(std::int64_t user, std::int64_t position) override {
    user_ = user;
    position_ = position;
  }
  void repeat() override {}
  bool grows() const override { return true; }
  std::vector<at::Tensor> tensors() const override { return call_python({"cache", shard_}); }

  std::uint64_t bytes() const override {
    std::map<const c10::StorageImpl*, std::uint64_t> sizes;
    for (const at::Tensor& tensor : tensors())
      sizes[tensor.storage().unsafeGetStorageImpl()] = tensor.storage().nbytes();
    std::uint64_t sum = 0;
    for (const auto& [storage, own] : sizes) sum += own;
    return sum;
  }

  std::int64_t tokens_in(const c10::IValue& prompt) const override {
    return call_python({"tokens_in", shard_}, tensors_in(prompt)).at(0).item<std::int64_t>();
  }

  c10::IValue input_for(const Workload& workload, const c10::IValue& prompt,
                        std::int64_t first_token) const override {
    return as_value(
        call_python(workload.kind == Workload::Kind::prefill
                        ? json{"start_of", shard_, workload.tokens}
                        : json{"tokens_of", shard_, workload.batch, workload.context, first_token},
                    tensors_in(prompt)));
  }

  void rewind() override {
    if (!arranged_) return;
    if (!is_decode()) {
      call_python({"forget", shard_});
      return;
    }
    // A twin has no past, but the library takes a pass with none for a prefill.
    position_ = std::max<std::int64_t>(position_, 1);
    call_python({"hold", shard_, arranged_->batch, position_ + 1});
  }

  json next_pass() const {
    return is_decode() ? json{"decode", shard_, user_, position_ + 1}
                       : json{"prefill", shard_, user_};
  }

 private:
  bool is_decode() const {
    return arranged_ ? arranged_->kind == Workload::Kind::decode : position_ > 0;
  }

  int shard_;
  std::optional<Workload> arranged_;
  std::int64_t user_ = 0;
  std::int64_t position_ = 0;
};

class EagerShard final : public Shard {
 public:
  explicit EagerShard(const std::vector<msg::LayerFile>& files) {
    std::map<std::string, at::Tensor> weights;
    json paths = json::array();
    bool is_share = false;
    for (const msg::LayerFile& file : files) {
      const PackageFile package(file.path);
      const LayerGraph& graph = package.graph().value();
      const Tensors whole = package.read_weights([&](const std::string& name) {
        return weights.contains(name) ? weights.at(name) : at::Tensor();
      });
      const auto names = c10::fmap(graph.weights, [](const auto& one) { return one.name; });
      const Tensors own = call_python({"share", number_, names}, whole);
      for (std::size_t i = 0; i < own.size(); ++i) {
        weights[names[i]] = own[i];
        is_share = is_share || own[i].sizes() != whole[i].sizes();
      }
      for (const std::string& name : graph.trained)
        trained_[name] = trained_[name] || file.shared_weights.contains(name);
      // Its name need not be text.
      paths.push_back(std::vector<unsigned char>(file.path.begin(), file.path.end()));
    }
    json described{{"files", paths}, {"names", json::array()}, {"trained", json::array()}};
    Tensors tensors;
    for (const auto& [name, tensor] : weights) {
      described["names"].push_back(name);
      tensors.push_back(tensor);
    }
    for (const auto& [name, is_shared] : trained_) described["trained"].push_back(name);
    call_python({"load", number_, described}, std::move(tensors));
    // A rank of the user's own runtime reads only its share.
    if (is_share) forget_resident_peak();
    if (files[0].cache) cache_.emplace(number_);
  }
  EagerShard(const EagerShard&) = delete;
  EagerShard& operator=(const EagerShard&) = delete;
  ~EagerShard() override {
    try {
      call_python({"release", number_});
    } catch (...) {  // NOLINT(bugprone-empty-catch): the process is about to end anyway
    }
  }

  c10::IValue forward(c10::IValue input) override {
    return run(cache_ ? cache_->next_pass() : json{"forward", number_}, std::move(input));
  }
  c10::IValue forward_layer(std::size_t index, c10::IValue&& input) override {
    return run({"forward_layer", number_, index}, std::move(input));
  }
  double take_entry_s() override { return std::exchange(entry_s_, 0); }

  void move_to(c10::Device device) override {
    is_on_cpu_ = device.is_cpu();
    call_python({"move_to", number_, device.str()});
  }
  std::uint64_t weights_bytes() const override {
    return total_bytes(c10::fmap(tensors(), describe));
  }
  bool has_side_effects() const override { return false; }
  bool keeps_usual_allocator() const override { return true; }
  KvCache* cache() override { return cache_ ? &*cache_ : nullptr; }

  std::vector<TrainedWeight> start_training() override {
    const Tensors tensors = call_python({"start_training", number_});
    std::vector<TrainedWeight> weights;
    weights.reserve(trained_.size());
    for (const auto& [name, is_shared] : trained_)
      weights.push_back({name, tensors.at(weights.size()), is_shared});
    return weights;
  }
  bool has_own_optimizer() const override { return true; }
  void step(Optimizer optimizer, double learning_rate, const Tensors& tensors) override {
    call_python({"step", number_, optimizer == Optimizer::sgd ? "sgd" : "adamw", learning_rate},
                tensors);
  }

  Tensors tensors() const override { return call_python({"tensors", number_}); }
  Tensors parameters() const override { return call_python({"parameters", number_}); }
  void mark_modules() override { call_python({"mark_modules", number_, mark_prefix}); }

 private:
  c10::IValue run(const json& request, c10::IValue input) {
    const Time start = std::chrono::steady_clock::now();
    c10::IValue output = as_value(call_python(request, tensors_in(std::exchange(input, {}))));
    // An accelerator is still at work while Python returns.
    const Time end = is_on_cpu_ ? std::chrono::steady_clock::now() : marks[1];
    entry_s_ += std::chrono::duration<double>((marks[0] - start) + (end - marks[1])).count();
    return output;
  }

  static int next_number() {
    static int count = 0;
    return count++;
  }

  int number_ = next_number();
  std::map<std::string, bool> trained_;  // It says of each whether layers share it.
  std::optional<LibraryCache> cache_;
  bool is_on_cpu_ = true;
  double entry_s_ = 0;
};

/// Its files hold their weights and describe their inputs as those of compiled layers do.
class Eager final : public Runtime {
 public:
  void prime() const override {}
  bool recognises(const std::string& path) const override {
    return std::ranges::any_of(zip_entry_names(path), [](const std::string& name) {
      return name.ends_with(passes_record);
    });
  }
  void hash(const std::string& path, Hasher& hasher) const override {
    aoti_runtime().hash(path, hasher);
  }
  std::string hash_computation(const std::string& path) const override {
    const LayerGraph graph = PackageFile(path).graph().value();
    return graph.trained.empty() ? graph.key : graph.key + msg::HashComputations::trained_mark;
  }
  void embed_weights(const msg::EmbedWeights& request) const override {
    aoti_runtime().embed_weights(request);
  }
  bool load_libraries(const std::string& /*path*/) const override { return false; }
  /// The manifest names the type wherever there is one.
  msg::WeightTypes weight_types(const std::string& /*path*/) const override { return {}; }
  c10::IValue make_inputs(const msg::MakeInputs& request, msg::MadeInputs& reply) const override {
    return aoti_runtime().make_inputs(request, reply);
  }
  std::unique_ptr<Shard> load(const std::vector<msg::LayerFile>& files) const override {
    return std::make_unique<EagerShard>(files);
  }
};

}  // namespace

const Runtime& eager_runtime() {
  static const Eager runtime;
  return runtime;
}

void set_up_python() {
  if (find_python()) call_python({"set_up", 0});
}

void mark_own_work() { marks = {marks[1], std::chrono::steady_clock::now()}; }

}  // namespace shardprof

// llama.cpp as this process has it: its settings, its devices, and what it logs and allocates.
#pragma once

#include <functional>
#include <set>

#include "common/messages.hpp"
#include "worker/runtimes/llama_cpp/api.hpp"

namespace shardprof::llama {

/// It comes before all else, and throws if a server cannot be used. If llama.cpp ever aborts,
/// `last_words` is told why.
void set_up(const msg::Setup& request, std::function<void(const std::string&)> last_words);

/// This is the file or the server that llama.cpp is at work on, for messages.
std::string& subject();

int threads();
const LlamaSettings& settings();
api::ThreadPool* thread_pool(int threads);
/// Returns ggml's number for one of the `cache_types`.
int cache_type(const std::string& name);

/// Null stands for the CPU, with the libraries that help it.
using Device = api::Device*;

/// By ggml's name in either case, or as PyTorch spells it. Throws if there is none.
Device find_device(const std::string& name);
std::string name_of(Device device);

msg::ListedDevices list_devices();
msg::RuntimeInfo describe_runtime(const std::string& device_name);

/// What the library logs while this lives. It tells a few things only so.
class Log {
 public:
  Log();
  Log(const Log&) = delete;
  Log& operator=(const Log&) = delete;
  ~Log();

  std::string text() const;
  /// `what` has failed, for the first reason that was logged.
  Error failure(const std::string& what) const;
  /// Returns what a context has set aside on each device, by its name. The CPU's include the
  /// buffers for copies to other devices.
  std::map<std::string, std::uint64_t> compute_bytes() const;

 private:
  std::size_t start_;
  std::size_t first_error_;
};

/// The tensors of weights and of cache that the library allocates while this lives.
class Allocations {
 public:
  Allocations();
  Allocations(const Allocations&) = delete;
  Allocations& operator=(const Allocations&) = delete;
  ~Allocations();

  std::vector<msg::PlacedTensor> placed() const;
  /// Whether some lie in a buffer of the CPU's that only its own kernels can read.
  bool are_repacked() const;

  std::map<api::Tensor*, api::BufferType*> tensors;
};

/// What the name of one of the cache's tensors says, as in "cache_k_l12".
struct CacheTensor {
  /// Keys and values have a row for each token, and a recurrent state has one for each user.
  enum class Kind { keys, values, state, constant };

  int block = 0;
  Kind kind = Kind::state;

  static std::optional<CacheTensor> of(const api::Tensor* tensor);
};

}  // namespace shardprof::llama

// llama.cpp as this process has it: its settings, its devices and what it logs.
#pragma once

#include <llama.h>

#include "common/messages.hpp"

namespace shardprof::llama {

/// Before all else. Throws if the library is of another version, or a server does not answer.
void set_up(const msg::Setup& request);

int threads();
const LlamaSettings& settings();
ggml_threadpool_t thread_pool();
ggml_type cache_type(const std::string& name);

/// Null stands for the CPU, with the libraries that help it.
using Device = ggml_backend_dev_t;

/// By ggml's name in either case, or as PyTorch spells it. Throws if there is none.
Device find_device(const std::string& name);
std::string name_of(Device device);
Device device_of(ggml_backend_buffer_t buffer);

msg::RuntimeInfo describe_runtime(const std::string& device_name);

/// What the library logs while this lives. It tells a few things only so.
class Log {
 public:
  Log();
  Log(const Log&) = delete;
  Log& operator=(const Log&) = delete;
  ~Log();

  /// `what` has failed, for the first reason that was logged.
  Error failure(const std::string& what) const;
  /// That a context has set aside. The CPU's include those for copies to other devices.
  std::uint64_t compute_bytes(Device device) const;
  /// By index, of a model that was loaded.
  bool has_window(int block) const;

 private:
  std::string text_;
  std::vector<std::string> errors_;
};

}  // namespace shardprof::llama

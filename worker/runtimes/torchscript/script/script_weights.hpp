// Where a loaded module's weights are, so that a model can be cut without being held.
#pragma once

#include <ATen/record_function.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/library.h>

#include "worker/tensors/references.hpp"

namespace shardprof {

enum class Weights {
  /// In the process's own memory, as a runtime holds them.
  loaded,
  /// With their own values, but those of a large archive stay in its file.
  borrowed,
  /// The same, except that a reference gets seeded values, in memory that many share.
  stand_ins,
  /// The same, except that a reference gets zeros that take no memory and cannot be written.
  unread,
};

/// Onto the CPU. Throws what LibTorch does.
torch::jit::Module load_with(Weights weights, const std::string& path,
                             torch::jit::ExtraFilesMap& extra);

/// Each once. A module whose weights are `loaded` has none.
std::vector<Reference> references_of(const torch::jit::Module& module);

/// A weight that was a reference is saved as one.
void save_script(const torch::jit::Module& module, const torch::jit::ExtraFilesMap& records,
                 const std::string& path);

/// Copies the file, with its weights in place of its references. It holds one weight at a time.
void embed_weights(const std::string& path, const std::string& output);

/// Surrounds whatever runs modules whose weights are not `loaded`. A weight that stays in its file
/// leaves memory again after each operator, and a product with a stand-in takes a shortcut.
class LightRuns {
 public:
  LightRuns();
  LightRuns(const LightRuns&) = delete;
  LightRuns& operator=(const LightRuns&) = delete;
  ~LightRuns() { at::removeCallback(callback_); }

 private:
  at::CallbackHandle callback_;
  torch::Library products_;
};

}  // namespace shardprof

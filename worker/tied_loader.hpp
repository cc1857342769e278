#pragma once

#include <torch/csrc/jit/api/module.h>

#include <map>

#include "common/messages.hpp"

namespace shardprof {

/// Loads layers so that they hold one copy of each weight that they share, even while loading: the
/// earlier ones let go of theirs first, and then get that of the newest.
class TiedLoader {
 public:
  torch::jit::Module load(const msg::LayerFile& file);

 private:
  void give(const std::string& path, const at::Tensor& weight);

  std::map<std::string, std::vector<torch::jit::Module>> holders_;  // by the weight's path
};

}  // namespace shardprof

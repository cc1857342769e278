// Reading TorchScript archives.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <string>

#include "common/hasher.hpp"

namespace shardprof {

/// Loads onto the CPU, wherever the module was saved from. It has a `forward`.
torch::jit::Module load_script(const std::string& path, torch::jit::ExtraFilesMap* extra = nullptr);

/// Unlike `Module::eval`, it also takes frozen modules, which have no mode.
void set_eval_mode(const torch::jit::Module& module);

/// Adds the archive's weights and code, but not what differs between two saves of one model: the
/// file's own name, and debug records, which hold paths of the machine that traced it.
void hash_script(const std::string& path, Hasher& hasher);

/// Of a layer that `split` has written: the module that each operator came from. The hash leaves it
/// out, as it changes no result.
constexpr const char* owners_record = "shardprof_owners";

/// One of the file's extra records; empty if it has none of that name.
std::string read_record(const std::string& path, const std::string& name);

}  // namespace shardprof

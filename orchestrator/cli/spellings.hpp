// The other ways in which people write a flag's value, such as VLLM, bf16 or CUDA:0.
#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

namespace shardprof::cli {

/// The values that its `CLI::IsMember` allows. Empty if it has none.
std::vector<std::string> choices_of(const CLI::Option& option);

/// Has every flag of the program and its commands turn a value into its usual spelling, before
/// anything checks or stores it. That covers config files too. Call it once all flags are declared.
void accept_other_spellings(CLI::App& app);

}  // namespace shardprof::cli

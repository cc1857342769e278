// The user's llama.cpp: where its programs are, and how to start them.
#pragma once

#include "orchestrator/base/files.hpp"
#include "orchestrator/process/child.hpp"

namespace shardprof {

/// This variable names the folder. `--llama-cpp` sets it too.
constexpr const char* llama_cpp_variable = "SHARDPROF_LLAMA_CPP";

/// Returns the folder with the programs: that which the user has named, else that on the PATH, else
/// the project's own. It throws, saying what to do, if there is none.
fs::path llama_cpp_folder();

/// It throws if this llama.cpp lacks that program.
Launch llama_cpp_launch(const std::string& program, std::vector<std::string> arguments);

/// Starts llama-completion with our worker in it. It throws if that build cannot be measured.
Launch llama_worker_launch();

/// Returns what this llama.cpp calls its RPC server, or else what the newest does.
std::string rpc_server_name();

/// Returns the line of a program's output that best says why it has failed.
std::string cause_in_log(const std::string& log);

/// Returns the files on this machine from which the newer builds take their defaults.
std::vector<fs::path> llama_config_files();

}  // namespace shardprof

// The largest inputs that are accepted, far above real use. docs/limits.md lists them.
#pragma once

#include <cstdint>

namespace shardprof::limits {

constexpr std::uint64_t file_bytes = 128'000'000;
constexpr std::uint64_t yaml_depth = 64;
constexpr std::uint64_t yaml_values = 8'000'000;
/// What aliases may add to a document.
constexpr std::uint64_t alias_values = 1'000'000;
constexpr std::uint64_t alias_bytes = 64'000'000;

/// In one results file, which must stay within the limits above.
constexpr std::uint64_t samples = 4'000'000;
constexpr std::uint64_t message_bytes = 256'000'000;

constexpr int layers = 20'000;
constexpr int batch_size = 1'000'000;
/// Of one conversation.
constexpr int tokens = 1 << 24;
constexpr int users = 4096;
constexpr int iterations = 1'000'000;
/// Of one training step.
constexpr int microbatches = 10'000;
constexpr std::uint64_t trace_depth = 100'000;
/// Of a trace's distinct names, and as much again of its threads.
constexpr std::uint64_t trace_name_bytes = 32'000'000;
constexpr int threads = 4096;
/// Of one host, and so also the largest degree of tensor parallelism.
constexpr int devices = 1024;
constexpr int requests = 2'000'000;
constexpr int hosts = 100'000;
/// Types of host times the square of the places to cut.
constexpr std::uint64_t plan_moves = 4'000'000'000;
/// Stages' times that the planner keeps, where they are no sums of their layers'.
constexpr std::uint64_t plan_times = 100'000'000;
/// And those that it keeps for training, each with its memory.
constexpr std::uint64_t plan_training_stages = 20'000'000;
constexpr double plan_seconds = 1e15;
constexpr std::uint64_t tensor_dims = 64;
constexpr std::int64_t tensor_elements = std::int64_t{1} << 36;

}  // namespace shardprof::limits

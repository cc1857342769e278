#include "orchestrator/results/generation.hpp"

#include <algorithm>
#include <fmt/format.h>

#include "common/error.hpp"
#include "common/runtimes.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {

std::string to_string(const Generation& generation) {
  return fmt::format("prompt {}, {} to generate, context {}, {}", generation.prompt, generation.gen,
                     generation.context, counted(generation.users, "user"));
}

std::string to_string(const Workload& workload) {
  return (workload.kind == Workload::Kind::prefill
              ? fmt::format("prefill of {}", workload.tokens)
              : fmt::format("decode of {} at {}", workload.batch, workload.context)) +
         (workload.without_flash ? " without flash attention" : "");
}

Generation settle(const GenerationRequest& request, const Generation& defaults) {
  const std::int64_t positions = defaults.positions;
  const int most = static_cast<int>(
      std::min<std::int64_t>(positions > 0 ? positions : limits::tokens, limits::tokens));
  const int room = request.context.value_or(most);
  Generation settled{.users = request.users.value_or(defaults.users),
                     .positions = positions,
                     .is_context_given = request.context || defaults.has_own_context(),
                     .least_prompt = defaults.least_prompt};
  const int usual_gen = request.gen.value_or(std::min(defaults.gen, room / 2));
  settled.prompt =
      request.prompt.value_or(std::max(std::min(defaults.prompt, room - usual_gen), 1));
  if (settled.prompt < settled.least_prompt) {
    throw UsageError(fmt::format(
        "the prompt's pictures or given inputs alone take {} tokens, and -p counts those too; "
        "raise it from {}",
        settled.least_prompt, settled.prompt));
  }
  settled.gen = request.gen.value_or(std::max(std::min(defaults.gen, room - settled.prompt), 1));
  const int needed = settled.prompt + settled.gen;
  settled.context =
      request.context.value_or(std::max(needed, defaults.has_own_context() ? defaults.context : 0));
  if (settled.context < needed) {
    throw UsageError(fmt::format(
        "a prompt of {} and an answer of {} need a context of {}, but -c is {}; raise it, or lower "
        "-p or -n",
        settled.prompt, settled.gen, needed, settled.context));
  }
  if (settled.context > most) {
    throw UsageError(fmt::format(
        "a context of {} tokens is beyond the {} {}; lower -p, -n or -c", settled.context, most,
        most == positions ? "positions of the model" : "that are allowed"));
  }
  return settled;
}

void check_users_of_llama_cpp(const Generation& generation) {
  if (generation.users <= llama_most_users) return;
  throw UsageError(fmt::format("llama.cpp serves at most {} users at once, not {}; lower --users",
                               llama_most_users, generation.users));
}

std::vector<Workload> workloads_of(const Generation& generation) {
  // Up to here a batch costs little more than one user does, so plans for a few users are covered.
  constexpr int usual_batch = 8;
  const int typical = generation.typical_context();
  const int longest = generation.context;
  const int shortest = std::clamp(generation.prompt / 32, 1, 16) + 1;
  std::vector<Workload> workloads{Workload::decode(1, typical)};
  const auto add = [&](const Workload& workload) {
    if (std::ranges::count(workloads, workload) == 0) workloads.push_back(workload);
  };
  // Short prompts make poorer use of a processor, so the lengths are closer together there.
  for (const int divisor : {1, 2, 8, 32}) {
    const int tokens = std::max(generation.prompt / divisor, generation.least_prompt);
    if (divisor == 1 || tokens > 1) add(Workload::prefill(tokens));
  }
  // Time is about linear in the context. One point between the ends shows whether it is.
  if (4 * typical < longest || 4 * typical > 3 * longest) {
    add(Workload::decode(1, std::max(longest / 2, shortest)));
  }
  const int largest = std::max(generation.users, usual_batch);
  constexpr int small_batch = 4;
  for (int batch = 1; batch <= largest;
       batch = batch < small_batch || batch == largest ? batch + 1 : std::min(2 * batch, largest)) {
    add(Workload::decode(batch, shortest));
    // Far beyond the users that were asked for, a long context would only take memory.
    const bool is_asked = batch < 2 * generation.users;
    add(Workload::decode(batch, is_asked ? longest : generation.prompt + generation.gen));
  }
  // Libraries have kernels of their own for small batches, so that 5 can cost as much as 8.
  for (int batch = small_batch + 1; batch < usual_batch; ++batch)
    add(Workload::decode(batch, shortest));
  return workloads;
}

std::vector<Workload> joint_workloads_of(const Generation& generation) {
  constexpr int long_context = 2048;
  constexpr int small_batch = 4;
  const int typical = generation.typical_context();
  const int shortest = std::min(typical, 16);
  const int longest = std::max(generation.context,
                               static_cast<int>(tokens_kept(long_context, generation.positions)));
  std::vector<Workload> workloads;
  const auto add = [&](const Workload& workload) {
    if (std::ranges::count(workloads, workload) == 0) workloads.push_back(workload);
  };
  for (const int context : {typical, shortest, longest}) add(Workload::decode(1, context));
  if (4 * typical < longest) add(Workload::decode(1, longest / 2));
  add(Workload::prefill(generation.prompt));
  constexpr int tile = llama_attention_tile;
  // It takes three lengths in whole tiles to show how the time bends.
  if (generation.prompt > tile && longest >= 3 * tile) {
    add(Workload::prefill(std::max(generation.prompt, 3 * tile)));
    add(Workload::prefill(std::max(generation.prompt / 4, 2 * tile)));
  }
  // Below a tile llama.cpp attends in another way, and below 32 tokens it multiplies in another.
  for (const int tokens : {tile, tile - 1, 32}) {
    if (tokens < generation.prompt) add(Workload::prefill(tokens));
  }
  const int largest = std::max(generation.users, small_batch);
  for (int half = 1; half < largest; half *= 2) {
    const int batch = std::min(2 * half, largest);
    add(Workload::decode(batch, shortest));
    if (half < generation.users) add(Workload::decode(batch, generation.context));
  }
  // Its kernels take four users together, so that three can cost as much.
  if (generation.users >= small_batch) add(Workload::decode(small_batch - 1, shortest));
  return workloads;
}

}  // namespace shardprof

// What is asked of a model that generates text, and the workloads that a profile of it measures.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/fields.hpp"
#include "common/limits.hpp"
#include "common/workload.hpp"

namespace shardprof {

constexpr int default_prompt = 512;  // of a model that can only generate
constexpr int default_gen = 128;

/// So many users at once, each with a prompt and an answer. Lengths are in tokens.
struct Generation {
  int prompt = 0;
  int gen = 0;
  int context = 0;  // that each user's cache has room for
  int users = 1;
  std::int64_t positions = 0;  // of the model; 0 if it names none
  bool is_context_given = false;
  int least_prompt = 0;  // Every prompt starts with so many given tokens, such as its pictures'.

  /// Whether the context is the user's choice, and not just the prompt and the answer.
  bool has_own_context() const { return is_context_given || context > prompt + gen; }
  /// That of a token in the middle of the answer.
  int typical_context() const { return prompt + std::max(gen / 2, 1); }
  bool operator==(const Generation&) const = default;

  static constexpr auto fields() {
    return std::tuple{
        field::required("prompt", &Generation::prompt).within(1, limits::tokens),
        field::required("gen", &Generation::gen).within(1, limits::tokens),
        field::required("context", &Generation::context).within(2, limits::tokens),
        field::required("users", &Generation::users).within(1, limits::users),
        field::optional("positions", &Generation::positions)
            .within(1, std::numeric_limits<int>::max()),
        field::optional("context_given", &Generation::is_context_given)
            .unless([](const Generation& one) { return one.context > one.prompt + one.gen; }),
        field::optional("least_prompt", &Generation::least_prompt).within(1, limits::tokens),
    };
  }
};

/// "prompt 512, 128 to generate, context 640, 4 users".
std::string to_string(const Generation& generation);
/// "prefill of 512", or "decode of 4 at 640".
std::string to_string(const Workload& workload);

/// As the flags give it.
struct GenerationRequest {
  std::optional<int> prompt;
  std::optional<int> gen;
  std::optional<int> context;
  std::optional<int> users;

  bool any() const { return prompt || gen || context || users; }
  /// The least that it needs, whatever the defaults.
  int least_context() const {
    return std::max(context.value_or(0), prompt.value_or(0) + gen.value_or(1));
  }
};

/// `defaults` has the model's positions, and stands in for what is not given. Its prompt and answer
/// are shortened if they would not fit, and its context grows if it must. Throws `UsageError`.
Generation settle(const GenerationRequest& request, const Generation& defaults);

/// Throws `UsageError` if llama.cpp cannot serve that many.
void check_users_of_llama_cpp(const Generation& generation);

/// The first is that of a row's main figures: one user's token in the middle of the answer.
std::vector<Workload> workloads_of(const Generation& generation);

/// The same under llama.cpp, which needs fewer batches, and reaches a long context at no cost.
std::vector<Workload> joint_workloads_of(const Generation& generation);

}  // namespace shardprof

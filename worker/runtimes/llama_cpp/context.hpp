// One of llama.cpp's contexts: the users' caches, and the passes that fill them.
#pragma once

#include <span>

#include "worker/runtimes/llama_cpp/library.hpp"
#include "worker/runtimes/llama_cpp/program.hpp"

namespace shardprof::llama {

/// Returns the flags that put every layer on that device.
Flags all_on(Device device);

struct Room {
  int users = 1;
  std::int64_t context = 0;  // of each
  bool flash_attention = true;
  int micro_batch = settings().micro_batch;

  /// They have the process's settings too.
  Flags flags() const;
};

class Context {
 public:
  /// The model must outlive it.
  Context(const Model& model, const Flags& flags);

  void use_threads(int for_tokens, int for_prompts);
  void forget();
  /// More tokens of one user. So many at the end get logits. Unless `at_once` is 0, llama.cpp gets
  /// no more than so many at a time.
  void read(int user, std::span<const std::int64_t> ids, std::size_t with_logits = 1,
            std::size_t at_once = 0);
  /// One more token for each of the first users.
  void step(std::span<const std::int64_t> ids);
  /// Of the latest call's token at that index; a negative one counts from the end.
  std::span<const float> logits(int index) const;

 private:
  struct Token {
    std::int32_t id = 0;
    std::int32_t user = 0;
    bool has_logits = false;
  };
  void run(std::span<Token> tokens);
  int process(std::span<Token> tokens);
  int decode(std::span<Token> tokens);

  std::unique_ptr<api::Context, void (*)(api::Context*)> context_;
  int vocabulary_;
  std::vector<std::int32_t> lengths_;
};

}  // namespace shardprof::llama

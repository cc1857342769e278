#include "worker/runtimes/llama_cpp/program.hpp"

#include <future>
#include <thread>

#include "common/text.hpp"
#include "worker/runtimes/llama_cpp/library.hpp"

namespace shardprof::llama {
namespace {

Main program_main = nullptr;

struct Reached {
  api::Model* model = nullptr;  // It is null if the load has failed.
  api::Opaque context{};
};

/// One run of the program's `main`.
struct Invocation {
  api::Model* loaded = nullptr;  // The program gets this one, and need not load it again.
  std::promise<Reached> reached;
};

thread_local Invocation* invocation = nullptr;

/// The thread stays, since the parameters point into its stack.
[[noreturn]] void stop_program(const Reached& reached) {
  invocation->reached.set_value(reached);
  for (;;) ::pause();
}

Reached run_program(const std::string& path, const Flags& flags, api::Model* loaded) {
  auto own = std::make_unique<Invocation>(loaded);
  std::future<Reached> reached = own->reached.get_future();
  Flags words = Flags{"llama-completion", "--log-disable", "--simple-io", "-m", path} + flags;
  std::thread([own = std::move(own), words = std::move(words), flags]() mutable {
    invocation = own.get();
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    program_main(static_cast<int>(words.size()), arguments.data(), environ);
    own->reached.set_exception(std::make_exception_ptr(
        Error("this llama.cpp cannot be measured, as its llama-completion loads no model with " +
              join(flags, " "))));
  }).detach();
  return reached.get();
}

}  // namespace

void set_program(Main main) { program_main = main; }

// With `--fit`, the first load is the program's own dry run of the flags.
Model::Model(std::string path, Flags flags, Weights weights)
    : path_(std::move(path)),
      flags_(std::move(flags) + Flags{"--fit", weights == Weights::absent ? "on" : "off"}),
      model_(nullptr, [](api::Model* model) { api::llama_model_free(model); }) {
  const Log log;
  model_.reset(run_program(path_, flags_, nullptr).model);
  if (!model_) throw log.failure("llama.cpp cannot load " + subject());
}

int Model::vocabulary() const {
  return api::llama_vocab_n_tokens(api::llama_model_get_vocab(get()));
}

api::Opaque Model::context_parameters(const Flags& more) const {
  return run_program(path_, flags_ + more, get()).context;
}

// The program calls these two in place of the library's.

extern "C" api::Model* llama_model_load_from_file(const char* path, api::Opaque parameters) {
  if (invocation != nullptr && invocation->loaded != nullptr) return invocation->loaded;
  api::Model* model = api::llama_model_load_from_file(path, parameters);
  if (invocation != nullptr && model == nullptr) stop_program({});
  return model;
}

extern "C" api::Context* llama_init_from_model(api::Model* model, api::Opaque parameters) {
  if (invocation != nullptr) stop_program({model, parameters});
  return api::llama_init_from_model(model, parameters);
}

}  // namespace shardprof::llama

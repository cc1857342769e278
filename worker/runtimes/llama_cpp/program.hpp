// The user's own llama-completion, as the one who turns llama.cpp's flags into its parameters.
//
// Flags are far steadier than the structs that they fill. So the worker runs the program's `main`
// in a thread, lets it load the model, and stops it for good where it would make a context. What it
// has passed to the library by then is exactly what those flags mean in this build.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "worker/runtimes/llama_cpp/api.hpp"

namespace shardprof::llama {

using Flags = std::vector<std::string>;

inline Flags operator+(Flags first, const Flags& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

using Main = int (*)(int, char**, char**);
void set_program(Main main);

enum class Weights {
  loaded,
  absent,  // The model can then only tell sizes.
};

class Model {
 public:
  /// It throws with the reason that llama.cpp has logged.
  Model(std::string path, Flags flags, Weights weights);

  api::Model* get() const { return model_.get(); }
  const std::string& path() const { return path_; }
  int vocabulary() const;
  /// Returns the parameters of a context, for the model's own flags and those.
  api::Opaque context_parameters(const Flags& more) const;

 private:
  std::string path_;
  Flags flags_;
  std::unique_ptr<api::Model, void (*)(api::Model*)> model_;
};

}  // namespace shardprof::llama

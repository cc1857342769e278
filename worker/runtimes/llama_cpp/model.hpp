// A model and its contexts in llama.cpp, and a watch on the graphs that they run.
#pragma once

#include <chrono>
#include <functional>
#include <llama-cpp.h>
#include <map>
#include <set>

#include "worker/runtimes/llama_cpp/library.hpp"

namespace shardprof::llama {

/// As `--device` and `-ts` give it, with `-ngl` their sum.
struct Offload {
  std::vector<Device> devices;
  std::vector<int> layers;

  static Offload all_on(Device device);
};

enum class Weights {
  loaded,
  mapped,  // never rearranged, so that the model need not fit in memory
  absent,  // it can only tell sizes
};

llama_model_ptr load_model(const std::string& path, Offload offload, Weights weights,
                           const Log& log);
int vocabulary_of(const llama_model& model);

/// N of a tensor's name that starts with `prefix`, N and `suffix`, or ends there if that is empty.
std::optional<int> index_in(std::string_view name, std::string_view prefix,
                            std::string_view suffix = "");

/// What a layer was seen to use.
struct Usage {
  std::set<const ggml_tensor*> weights;
  std::set<ggml_tensor*> cache;  // with a row for each token
  std::set<ggml_tensor*> state;  // with one for each user
  bool has_ended = false;
};

/// Here a layer is counted from 0: the embedding, each block, and the head.
class GraphWatch {
 public:
  /// `blocks` are those that run.
  explicit GraphWatch(int blocks) : usage_(blocks + 2), seconds_(blocks + 2) {}

  /// The work stops after each of those layers, to read the clock. Returns each layer's seconds
  /// since the stop before it.
  const std::vector<double>& time(const std::set<int>& stops, const std::function<void()>& work);
  /// Its tokens take their places in the cache, but nothing is computed.
  void skip(const std::function<void()>& work);
  /// `work` must be one token's. Throws if the graph does not mark where a block ends.
  const std::vector<Usage>& observe(const std::function<void()>& work);

  static bool on_node(ggml_tensor* node, bool is_asking, void* watch);

 private:
  using Clock = std::chrono::steady_clock;
  enum class Mode { plain, skipping, observing };

  int head() const { return static_cast<int>(usage_.size()) - 1; }
  std::optional<int> layer_ended_by(const ggml_tensor& node) const;
  bool stops_after(ggml_tensor& node);
  void note_usage(const ggml_tensor& node);
  void lap(int layer);

  Mode mode_ = Mode::plain;
  std::set<int> stops_;
  std::vector<Usage> usage_;
  std::vector<double> seconds_;
  int current_ = 0;
  Clock::time_point last_;
};

struct Room {
  int users = 1;
  std::int64_t context = 0;  // of each
  bool flash_attention = true;
};

class Context {
 public:
  /// The model and the watch must outlive it.
  Context(llama_model& model, const Room& room, GraphWatch* watch, const Log& log);

  void forget();
  /// More tokens of one user. So many at the end get logits.
  void read(int user, std::span<const std::int64_t> ids, std::size_t with_logits = 1);
  /// One more token for each of the first users.
  void step(std::span<const std::int64_t> ids);
  /// Of the latest call's token at that index; a negative one counts from the end.
  std::span<const float> logits(int index) const;

 private:
  struct Token {
    std::int64_t id = 0;
    int user = 0;
    bool has_logits = false;
  };
  void run(std::span<const Token> tokens);

  llama_context_ptr context_;
  int vocabulary_;
  std::vector<llama_pos> lengths_;
};

}  // namespace shardprof::llama

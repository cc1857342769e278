// Continuous batching, as the servers do it. Whenever the pipeline can take another batch, that has
// a token of each answer that is ready, and as much of the waiting prompts as there is room for.
// When the cache is full, the latest request gives up its part, and is computed again later.
#pragma once

#include "orchestrator/plan/server/cache_rules.hpp"
#include "orchestrator/plan/server/calibration.hpp"
#include "orchestrator/plan/server/requests.hpp"

namespace shardprof {

/// The tokens that go through the stages together.
struct Batch {
  struct Chunk {
    int first = 0;  // So many of the prompt's tokens have gone through before.
    int end = 0;
  };

  int decodes = 0;
  double contexts = 0;  // It is the sum over those.
  std::vector<Chunk> chunks;
};

/// What any batch takes, from a table of pure passes.
class BatchTimes {
 public:
  /// It returns the time of each action that `pass_actions` lists for one batch.
  using Pass = std::function<std::vector<double>(const Workload&)>;

  BatchTimes() = default;
  /// Beyond `measured_batch`, a decode takes no less than a prompt of as many tokens. Where a batch
  /// `is_one_pass`, it reads the weights once, so a chunk adds only what it takes beyond one token.
  BatchTimes(const Pass& pass, int sequences, int context, int measured_batch,
             bool is_one_pass = true);

  int stages() const { return static_cast<int>(prompts_.front().size() / 2); }
  void fill(const Batch& batch, const Calibration& calibration, std::vector<double>& seconds) const;

 private:
  using Times = std::vector<double>;

  bool is_one_pass_ = true;
  std::vector<int> lengths_;
  std::vector<Times> prompts_;
  std::vector<int> contexts_;
  std::vector<std::vector<Times>> decodes_;  // They are by batch from 1, and then by context.
};

/// One replica.
struct Server {
  BatchTimes times;
  ServerCache cache;
  int context = 0;  // The server is told this one.
  int sequences = 1;
  int batch_tokens = 1;
  bool mixes = true;  // Otherwise prompts go first, and have their batches to themselves.
  Calibration calibration;
};

/// These count from the request's arrival.
struct Answer {
  double first_s = 0;
  double last_s = 0;
};

/// The requests are in the order of their arrival, and the cache must hold each by itself.
std::vector<Answer> serve(const Server& server, const std::vector<Request>& requests);

}  // namespace shardprof

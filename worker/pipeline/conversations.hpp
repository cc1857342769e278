// One stage's part in generating text; see `msg::Generate`.
#pragma once

#include <deque>

#include "worker/pipeline/queue.hpp"
#include "worker/runtimes/runtime.hpp"

namespace shardprof {

/// For a decoder's first layer.
at::Tensor prompt_tensor(const std::vector<std::int64_t>& ids);

/// One pass. Every stage takes the same turns in the same order, so only tensors have to travel.
struct Turn {
  std::int64_t user = 0;  // the first of its batch
  std::int64_t users = 1;
  std::int64_t position = 0;

  bool is_prefill() const { return position == 0; }
};

/// That give each user so many tokens.
std::vector<Turn> turns_of(const msg::Generate& schedule, int tokens);

/// What the first layer takes in that turn, given the tokens so far.
at::Tensor ids_for(const Turn& turn, const msg::Generate& schedule, const msg::Tokens& tokens);

/// Empty if the tokens that the users got in that turn are the likeliest by these logits.
std::string find_other_token(const Turn& turn, const at::Tensor& logits,
                             const msg::Generate& schedule, const msg::Tokens& tokens);

class Conversations {
 public:
  using Pass = std::function<c10::IValue(const Turn&, const c10::IValue& input)>;

  /// A lone stage has neither queue. Otherwise the last one's leads to the first.
  Conversations(const msg::Generate& schedule, bool is_first, QueueReceiver* before,
                QueueSender* after, Pass pass);

  /// Runs them all from their prompts. The first stage adds their times to `found`, and the last
  /// gives it their tokens.
  void run(int tokens, msg::Generated& found);

 private:
  using Time = std::chrono::steady_clock::time_point;

  void lead(int tokens, msg::Generated& found);
  void take_turn(const Turn& turn, const c10::IValue& input);
  /// Waits for the tokens of the oldest turn that is under way.
  void receive_tokens();

  const msg::Generate& schedule_;
  bool is_first_;
  QueueReceiver* before_;
  QueueSender* after_;
  Pass pass_;
  // In the last stage:
  msg::Tokens picked_;
  std::deque<at::Tensor> to_itself_;
  // In the first:
  std::deque<Turn> under_way_;
  msg::Tokens received_;
  std::vector<Time> latest_;  // by user: when a token last came
};

}  // namespace shardprof

#include "worker/pipeline/conversations.hpp"

#include <ATen/ops/tensor.h>

namespace shardprof {
namespace {

std::int64_t prompt_length(const msg::Generate& schedule) {
  return std::ssize(schedule.prompts.at(0));
}

/// Which of each user's tokens the turn gives, counted from 0.
std::size_t token_of(const Turn& turn, const msg::Generate& schedule) {
  return turn.is_prefill() ? 0 : turn.position - prompt_length(schedule) + 1;
}

/// That token of each of the turn's users.
at::Tensor column_of(const msg::Tokens& tokens, const Turn& turn, std::size_t index) {
  std::vector<std::int64_t> ids(turn.users);
  for (std::int64_t i = 0; i < turn.users; ++i) ids[i] = tokens.at(turn.user + i).at(index);
  return at::tensor(ids);
}

void append_column(msg::Tokens& tokens, const Turn& turn, const at::Tensor& ids) {
  const std::int64_t* values = ids.const_data_ptr<std::int64_t>();
  for (std::int64_t i = 0; i < turn.users; ++i) tokens.at(turn.user + i).push_back(values[i]);
}

/// The first tokens come round together. Were they to wait in the queues, those would fill up while
/// the first stage still has prompts to send.
Turn all_prompts(const msg::Generate& schedule) { return {0, std::ssize(schedule.prompts), 0}; }

}  // namespace

at::Tensor prompt_tensor(const std::vector<std::int64_t>& ids) {
  return at::tensor(ids).unsqueeze(0);
}

std::vector<Turn> turns_of(const msg::Generate& schedule, int tokens) {
  std::vector<Turn> turns;
  turns.reserve(schedule.prompts.size() + tokens * schedule.groups.size());
  for (std::int64_t user = 0; user < std::ssize(schedule.prompts); ++user) turns.push_back({user});
  for (int step = 0; step + 1 < tokens; ++step) {
    std::int64_t user = 0;
    for (const int users : schedule.groups) {
      turns.push_back({std::exchange(user, user + users), users, prompt_length(schedule) + step});
    }
  }
  return turns;
}

at::Tensor ids_for(const Turn& turn, const msg::Generate& schedule, const msg::Tokens& tokens) {
  if (turn.is_prefill()) return prompt_tensor(schedule.prompts.at(turn.user));
  return column_of(tokens, turn, token_of(turn, schedule) - 1).unsqueeze(1);
}

std::string find_other_token(const Turn& turn, const at::Tensor& logits,
                             const msg::Generate& schedule, const msg::Tokens& tokens) {
  const std::size_t index = token_of(turn, schedule);
  for (std::int64_t i = 0; i < turn.users; ++i) {
    const at::Tensor row = logits[i].to(at::kDouble);
    if (row.isnan().any().item<bool>()) return "the logits are NaN, which shows nothing";
    const std::int64_t got = tokens.at(turn.user + i).at(index);
    if (row[got].item<double>() >= row.max().item<double>()) continue;
    return c10::str("token ", index + 1, " of user ", turn.user + i + 1, " is ", got, ", not ",
                    row.argmax().item<std::int64_t>());
  }
  return "";
}

Conversations::Conversations(const msg::Generate& schedule, bool is_first, QueueReceiver* before,
                             QueueSender* after, Pass pass)
    : schedule_(schedule),
      is_first_(is_first),
      before_(before),
      after_(after),
      pass_(std::move(pass)),
      latest_(schedule.prompts.size()) {}

void Conversations::run(int tokens, msg::Generated& found) {
  picked_ = received_ = msg::Tokens(schedule_.prompts.size());
  if (is_first_) {
    lead(tokens, found);
  } else {
    for (const Turn& turn : turns_of(schedule_, tokens)) {
      take_turn(turn, before_->receive());
      before_->release();
    }
  }
  if (schedule_.is_last) found.tokens = picked_;
}

void Conversations::lead(int tokens, msg::Generated& found) {
  using Seconds = std::chrono::duration<double>;
  const std::vector<Turn> turns = turns_of(schedule_, tokens);
  const std::size_t users = schedule_.prompts.size();
  std::vector<Time> began(users, std::chrono::steady_clock::now());
  for (const Turn& turn : std::span(turns).first(users)) {
    take_turn(turn, ids_for(turn, schedule_, received_));
  }
  under_way_.push_back(all_prompts(schedule_));
  receive_tokens();
  found.ttft_s.push_back(Seconds(latest_[0] - began[0]).count());

  // With more under way than the ring holds, every stage would wait for the next.
  const std::size_t room = queue_slots * schedule_.stages;
  for (const Turn& turn : std::span(turns).subspan(users)) {
    const std::size_t needed = token_of(turn, schedule_);
    while (received_[turn.user].size() < needed || under_way_.size() == room) receive_tokens();
    if (needed == 1) std::fill_n(&began[turn.user], turn.users, std::chrono::steady_clock::now());
    take_turn(turn, ids_for(turn, schedule_, received_));
    under_way_.push_back(turn);
  }
  while (!under_way_.empty()) receive_tokens();
  if (tokens == 1) return;
  Seconds all{0};
  for (std::size_t user = 0; user < users; ++user) all += latest_[user] - began[user];
  found.tpot_s.push_back(all.count() / static_cast<double>(users) / (tokens - 1));
}

void Conversations::take_turn(const Turn& turn, const c10::IValue& input) {
  const c10::IValue output = pass_(turn, input);
  if (!schedule_.is_last) {
    after_->send(output);
    return;
  }
  at::Tensor ids = output.toTensor().argmax(-1);
  append_column(picked_, turn, ids);
  if (turn.is_prefill()) {
    if (turn.user + 1 < std::ssize(picked_)) return;
    ids = column_of(picked_, all_prompts(schedule_), 0);
  }
  if (after_ != nullptr) {
    after_->send(ids);
  } else {
    to_itself_.push_back(std::move(ids));
  }
}

void Conversations::receive_tokens() {
  const Turn turn = under_way_.front();
  under_way_.pop_front();
  if (before_ != nullptr) {
    append_column(received_, turn, before_->receive().toTensor());
    before_->release();
  } else {
    append_column(received_, turn, to_itself_.front());
    to_itself_.pop_front();
  }
  std::fill_n(&latest_[turn.user], turn.users, std::chrono::steady_clock::now());
}

}  // namespace shardprof

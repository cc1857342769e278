#include "fleet/lead/leader.hpp"

#include <fmt/format.h>

#include <numeric>
#include <thread>

#include "fleet/net/backoff.hpp"
#include "fleet/net/post.hpp"
#include "orchestrator/io/signals.hpp"

namespace shardprof::fleet {

Leader::Leader(const World& world, Member& member, double timeout_s)
    : world_(world), member_(member), timeout_s_(timeout_s) {
  member.uplink() = {
      .attend = [this] { attend_for_member(true); },
      .pause = [this] { attend_for_member(false); },
      .tell = [this](News news, bool /*waits*/) { listener_.hear(0, std::move(news)); }};
}

std::vector<int> Leader::all_ranks() const {
  std::vector<int> ranks(world_.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

void Leader::meet() {
  check_versions(world_);
  has_met_ = true;
  std::vector<letter::Introduction> ranks;
  ranks.reserve(world_.size());
  for (auto& [rank, self] : ask_each(all_ranks(), letter::Introduce{}))
    ranks.push_back(std::move(self));
  hosts_ = name_hosts(ranks);
  std::map<int, letter::Name> names;
  for (const int rank : all_ranks()) names[rank] = {hosts_[rank].name};
  ask(std::move(names));
}

std::map<int, Letter> Leader::exchange(std::map<int, Letter> requests, Order order,
                                       const Listener& listener) {
  listener_ = listener;
  for (auto& [rank, request] : requests) {
    const std::string line =
        order == Order::at_once ? std::to_string(rank) : hosts_[rank].self.machine;
    lines_[line].push_back({rank, std::move(request)});
  }
  for (const auto& [line, turns] : lines_) start_next(line);
  for (Backoff backoff; !asked_.empty();) {
    if (const std::optional<Letter> request = std::exchange(own_request_, std::nullopt)) {
      try {
        handle(0, member_.answer(*request, world_));
      } catch (const Dismissed&) {
        std::rethrow_exception(failure_);
      }
      if (failure_) std::rethrow_exception(failure_);
    } else if (attend(false)) {
      backoff.reset();
    } else {
      backoff.rest(Backoff::idle);
    }
  }
  lines_.clear();
  listener_ = {};
  return std::exchange(replies_, {});
}

void Leader::start_next(const std::string& line) {
  std::deque<Turn>& turns = lines_.at(line);
  if (turns.empty()) return;
  Turn turn = std::move(turns.front());
  turns.pop_front();
  auto* measure = std::get_if<letter::Measure>(&turn.request);
  const bool waits = measure != nullptr && turn.rank > 0 &&
                     hosts_[turn.rank].self.machine == hosts_[0].self.machine;
  if (waits) measure->waits = true;
  asked_[turn.rank] = {line, waits};
  if (turn.rank == 0) {
    own_request_ = std::move(turn.request);
    return;
  }
  // A rank that is frozen never takes a long letter.
  Transfer sending = post(world_, turn.rank, turn.request);
  for (Backoff backoff; !sending.is_done(); backoff.rest(Backoff::brief)) check_silence(turn.rank);
}

bool Leader::attend(bool is_timing) {
  bool has_heard = false;
  while (auto taken = take_letter(world_, any_rank)) {
    has_heard = true;
    handle(taken->first, std::move(taken->second));
  }
  for (const auto& [rank, asked] : asked_) {
    is_timing = is_timing || (asked.waits && waiting_ != rank);
    if (rank > 0) check_silence(rank);
  }
  listener_.between(!is_timing);
  if (const auto rank = std::exchange(waiting_, std::nullopt))
    wait_for(post(world_, *rank, letter::Done{}));
  return has_heard;
}

void Leader::attend_for_member(bool is_timing) {
  try {
    if (!failure_) attend(is_timing);
  } catch (const Error&) {
    failure_ = std::current_exception();
  }
  if (failure_) throw Dismissed();
}

void Leader::handle(int rank, Letter letter) {
  Asked& asked = asked_.at(rank);
  ++asked.letters;
  if (std::holds_alternative<letter::Alive>(letter)) return;
  if (auto* gathered = std::get_if<letter::Gathered>(&letter)) {
    if (asked.waits) waiting_ = rank;
    listener_.hear(rank, std::move(gathered->news));
    return;
  }
  const std::string line = asked.line;
  asked_.erase(rank);
  if (const auto* failed = std::get_if<letter::Failed>(&letter)) {
    const std::string cause = who(rank) + " failed: " + failed->cause;
    if (failed->wrong_usage) throw UsageError(cause);
    throw Error(cause);
  }
  replies_[rank] = std::move(letter);
  start_next(line);
}

void Leader::check_silence(int rank) {
  // A rank speaks once a second, and names a worker that hangs itself.
  constexpr double allowance_s = 5;
  Asked& asked = asked_.at(rank);
  if (asked.silence.seconds_at(asked.letters) <= timeout_s_ + allowance_s) return;
  throw Error(fmt::format("{} has said nothing for {:g} s; if it is only slow, raise --timeout",
                          who(rank), timeout_s_ + allowance_s));
}

std::string Leader::who(int rank) const {
  const std::string host = hosts_.empty() ? fmt::format("rank {}", rank) : hosts_[rank].name;
  return roles_.contains(rank) ? roles_.at(rank) + " on " + host : host;
}

void Leader::dismiss(int status) {
  if (!has_met_) return;
  asked_.erase(0);
  const bool together = asked_.empty() && !is_interrupted();
  std::vector<Transfer> letters;
  for (int rank = 1; rank < world_.size(); ++rank) {
    letters.push_back(post(world_, rank, letter::Leave{status, together}));
  }
  // A rank may be gone, and must not be waited for.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
  for (Transfer& letter : letters) {
    while (!letter.is_done() && (together || std::chrono::steady_clock::now() < deadline)) {
      std::this_thread::yield();
    }
  }
  if (together) world_.finish();
}

}  // namespace shardprof::fleet

#include "fleet/rank/follower.hpp"

#include "fleet/net/backoff.hpp"
#include "fleet/net/post.hpp"
#include "orchestrator/io/signals.hpp"

namespace shardprof::fleet {
namespace {

class Follower {
 public:
  Follower(const World& world, Member& member) : world_(world), member_(member) {
    member.uplink() = {.attend = [this] { attend(); },
                       .pause = [this] { attend(); },
                       .tell =
                           [this](News news, bool waits) {
                             send(letter::Gathered{std::move(news)});
                             if (waits) next_letter();
                           }};
  }
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;
  ~Follower() { member_.uplink() = {}; }

  int run() {
    try {
      check_versions(world_);
      for (;;) send(member_.answer(next_letter(), world_));
    } catch (const Dismissed&) {
      if (!leave_->together) return leave_->status;
      world_.finish();
      return 0;  // rank 0 speaks for the job
    } catch (const Interrupted&) {
      return 130;  // and says how to resume it
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::optional<Letter> look() {
    if (!leave_) {
      auto taken = take_letter(world_, 0);
      if (!taken) return std::nullopt;
      const auto* leave = std::get_if<letter::Leave>(&taken->second);
      if (leave == nullptr) return std::move(taken->second);
      leave_ = *leave;
    }
    throw Dismissed();
  }

  Letter next_letter() {
    for (Backoff backoff;; backoff.rest(Backoff::idle)) {
      if (std::optional<Letter> letter = look()) return std::move(*letter);
    }
  }

  void attend() {
    look();  // only `Leave` comes during a request
    if (Clock::now() - last_sent_ > std::chrono::seconds(1)) send(letter::Alive{});
  }

  void send(const Letter& letter) {
    if (leave_) throw Dismissed();
    wait_for(post(world_, 0, letter));
    last_sent_ = Clock::now();
  }

  const World& world_;
  Member& member_;
  std::optional<letter::Leave> leave_;
  Clock::time_point last_sent_;
};

}  // namespace

int follow(const World& world, Member& member) { return Follower(world, member).run(); }

}  // namespace shardprof::fleet

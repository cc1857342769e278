#include "orchestrator/plan/playing.hpp"

namespace shardprof {
namespace {

struct Player {
  int passes = 0;
  double free_s = 0;
  // When each microbatch or gradient that has been sent to it arrives:
  std::vector<double> inputs_s;
  std::vector<double> gradients_s;
};

void send_over(std::vector<double>& arrivals_s, double ready_s, double transfer_s) {
  arrivals_s.push_back(std::max(ready_s, arrivals_s.empty() ? 0 : arrivals_s.back()) + transfer_s);
}

// Stage `i` goes on until it lacks something.
void advance(std::vector<Player>& players, std::size_t i, std::span<const StageWork> stages,
             int microbatches, int held, const PassWatcher& watch) {
  for (Player& own = players[i]; own.passes < 2 * microbatches; ++own.passes) {
    const ScheduledPass pass = scheduled_pass(own.passes, microbatches, held);
    const std::vector<double>& arrivals_s = pass.is_backward ? own.gradients_s : own.inputs_s;
    if (pass.microbatch >= std::ssize(arrivals_s)) return;
    const double start_s = std::max(own.free_s, arrivals_s[pass.microbatch]);
    own.free_s = start_s + (pass.is_backward ? stages[i].backward_s : stages[i].forward_s);
    if (watch) watch(i, pass, start_s, own.free_s);
    if (!pass.is_backward && i + 1 < stages.size())
      send_over(players[i + 1].inputs_s, own.free_s, stages[i].transfer_s);
    if (pass.is_backward && i > 0)
      send_over(players[i - 1].gradients_s, own.free_s, stages[i - 1].gradient_transfer_s);
  }
}

}  // namespace

Played play(Schedule schedule, int microbatches, std::span<const StageWork> stages,
            const std::vector<Exchange>& exchanges, const PassWatcher& watch) {
  const std::size_t count = stages.size();
  std::vector<Player> players(count);
  players.front().inputs_s.resize(microbatches);
  players.back().gradients_s.resize(microbatches);
  // The first stage is the last to end.
  while (players.front().passes < 2 * microbatches) {
    for (std::size_t i = 0; i < count; ++i) {
      const int held = microbatches_held(schedule, microbatches, static_cast<int>(count - i));
      advance(players, i, stages, microbatches, held, watch);
    }
  }
  for (const auto& [holders, seconds] : exchanges) {
    double start_s = 0;
    for (const std::size_t i : holders) start_s = std::max(start_s, players[i].free_s);
    for (const std::size_t i : holders) players[i].free_s = start_s + seconds;
  }
  Played played;
  for (std::size_t i = 0; i < count; ++i) {
    const double start_s =
        played.optimizer_start_s.emplace_back(players[i].free_s + stages[i].reduce_s);
    played.step_s = std::max(played.step_s, start_s + stages[i].optimizer_s);
  }
  return played;
}

}  // namespace shardprof

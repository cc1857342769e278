#pragma once

#include <chrono>
#include <functional>
#include <optional>

namespace shardprof {

/// Saves soon after a change, but so seldom that saving stays a tenth of the run.
class SavePacer {
 public:
  using Seconds = std::chrono::duration<double>;

  /// A change waits for `delay`, so that later ones are saved with it.
  SavePacer(std::function<void()> save, Seconds delay) : save_(std::move(save)), delay_(delay) {}

  void note_change();
  /// Saves if that falls due within `margin`, or has been due for as long if that is negative. Once
  /// the run is interrupted, everything is due.
  void save_if_due(Seconds margin = Seconds(0));
  /// Saves whatever is new.
  void save();

  /// Runs `work`, and saves after it even if it throws.
  void saving(const std::function<void()>& work);

 private:
  using Clock = std::chrono::steady_clock;

  std::function<void()> save_;
  Seconds delay_;
  Seconds rest_{0};  // between two saves
  Clock::time_point last_save_;
  std::optional<Clock::time_point> oldest_change_;
};

}  // namespace shardprof

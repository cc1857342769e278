// Decides which passes a group of workers takes, so that few are needed. It reads no clock.
//
// Layers that do the same work form a pool, and any other job is a pool of one. A *turn* is one
// workload's way through the group, and takes at least one layer of every pool, so that none finds
// its own weights still in the cache. A round gives a turn to each workload that is among the least
// sure, which are those with at least half the largest margin.
//
// The first five turns of the main workload take every layer. After that a pool's layers rotate,
// and a further workload runs in only a few of them. Every layer still runs the whole prompt and
// the largest batches once, for its memory. A layer that differs from its pool in turn after turn
// leaves it. Pools do not reach across groups.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "orchestrator/profile/job.hpp"

namespace shardprof {

/// Workloads are counted as in `Job::workloads`. Jobs are returned in the order of the group.
class Turns {
 public:
  struct Member {
    Job* job = nullptr;
    std::string work;  // It is the same for the jobs of one pool, and empty for any other.
    /// So many layers take its times. With 0, it only accompanies the others in their turns.
    int weight = 1;
  };

  /// It takes `cold_bytes` of other weights to push a layer's own out of the caches.
  Turns(const std::vector<Member>& members, const StoppingRule& rule, std::uint64_t cold_bytes);

  /// Leaves out the jobs that have stopped running, and parts each layer that differs from its
  /// pool. Call it before each round, and before asking whether another is needed.
  void review();

  /// Returns the jobs that need an untimed pass of that workload next. Those that are warm by the
  /// example of an equal layer are marked so.
  std::vector<Job*> to_warm_up(std::size_t workload);
  bool is_warm();
  /// Call it after each round of those.
  void end_warm_up();

  /// Returns the workloads of the next round, with the main one last. None means that all is done.
  std::vector<std::size_t> next_round();
  /// Returns the jobs to time, after which `end_turn` is due.
  std::vector<Job*> begin_turn(std::size_t workload);
  /// `spent_s` is what the turn has taken.
  void end_turn(std::size_t workload, double spent_s);
  void end_round() { ++rounds_; }

  bool is_pooled(const Job& job) const;
  /// Gives every job the samples of its pool.
  void share_samples();

 private:
  struct Layer {
    Job* job = nullptr;
    int weight = 1;
    std::vector<std::vector<int>> turns;  // It has the turn of each sample, by workload.
  };
  using Layers = std::vector<Layer*>;

  /// What is known of a pool's time under one workload.
  struct Known {
    double time_s = 0;   // of one layer
    double total_s = 0;  // of all the layers that take it
    double margin = 0;
    std::size_t turns = 0;
    std::size_t samples = 0;
    bool is_full = false;
  };

  struct Equals {
    Layers layers;
    // These are by workload:
    /// A further workload runs in a few of the layers only, since each needs a warm-up for it.
    std::map<std::size_t, Layers> teams;
    std::map<std::size_t, std::size_t> taken;  // It counts the passes, for the rotation.
    std::map<std::size_t, Layers> suspects;    // They seem to differ from the others.
    mutable std::map<std::size_t, Known> known;
  };

  /// How far a workload's sampling has got.
  struct Need {
    bool lacks_least = false;
    double margin = 0;
  };

  bool is_key(std::size_t workload) const { return workload == 0 || workload == prompt_; }
  Known known_of(const Equals& pool, std::size_t workload) const;
  static Layers suspects_of(const Equals& pool, std::size_t workload);
  bool lacks_least(const Equals& pool, std::size_t workload, bool is_long) const;
  Need need_of(std::size_t workload) const;
  bool rests(std::size_t workload) const;
  std::optional<double> conversation_s() const;
  bool has_time() const;

  Layers team_of(Equals& pool, std::size_t workload) const;
  Layers turn_of(Equals& pool, std::size_t workload, bool is_needy) const;
  static bool begins_unlike(const Equals& pool, std::size_t place);
  bool part_one(Equals& pool);
  void keep_untimed(Layer& layer, std::size_t workload, double other_s);

  StoppingRule rule_;
  std::uint64_t cold_bytes_;
  std::vector<Workload> workloads_;
  std::size_t prompt_ = 0;  // It is the whole prompt's workload, or 0 outside generation.
  std::vector<Layer> layers_;
  std::vector<Equals> pools_;
  std::vector<double> spent_s_;  // by workload
  int rounds_ = 0;
  int turn_ = 0;
};

}  // namespace shardprof

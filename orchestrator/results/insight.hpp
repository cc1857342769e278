// The parts of a row that explain its time and memory.
#pragma once

#include <map>

#include "common/insight.hpp"
#include "orchestrator/io/yaml.hpp"

namespace shardprof {

/// All the calls of one operator in one pass.
struct Operator {
  std::string name;
  std::string kind;  // its class among the hot paths
  std::uint64_t calls = 0;
  double self_s = 0;
  double total_s = 0;
  double device_s = 0;  // of the kernels that it launches itself
  std::uint64_t flops = 0;
  // Of the calls that take longest together:
  std::vector<Shape> input_shapes;
  std::string module;

  /// What ranks it.
  std::pair<double, double> cost() const { return {device_s, self_s}; }
};

struct Operators {
  std::vector<Operator> top;
  std::uint64_t count = 0;  // of which those are the top
  std::uint64_t flops = 0;
  std::map<std::string, double> seconds_by_kind;
};

struct Growth {
  double bytes_per_pass = 0;
  bool is_steady = false;
};

/// Empty with too few passes to tell.
std::optional<Growth> find_growth(std::vector<HeldBytes> held);

struct Insight {
  std::optional<MemoryPhases> phases;
  std::optional<Growth> growth;
  std::optional<Operators> operators;
  std::vector<TensorPhase> tensors;
  std::optional<double> backward_s;
  std::optional<std::uint64_t> saved_bytes;

  bool leaks() const { return growth && growth->is_steady; }
  /// Takes what was found apart from the timed passes, where this lacks it.
  void fill_from(const Insight& other);
  /// Over a pass of that length; empty if no FLOPs are known.
  std::optional<double> gflops_per_s(double pass_s) const;
};

/// Adds its keys to a row.
void put_insight(yaml::Node& row, const Insight& insight, double pass_s);
/// Takes them out of one.
Insight take_insight(yaml::Node& row);

}  // namespace shardprof

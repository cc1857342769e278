// Times the parts of a pass, by stopping llama.cpp's graphs where a layer or its experts end.
//
// Here a layer is counted from 0: the embedding, each block, and the head.
#pragma once

#include <functional>

#include "worker/runtimes/llama_cpp/library.hpp"

namespace shardprof::llama {

using Work = std::function<void()>;

struct Stops {
  int layers = 0;
  std::set<int> after;           // The pass ends with the head, which needs no stop.
  std::set<int> around_experts;  // These layers have their experts timed apart.
  bool waits = false;            // A device shows that it has finished only by giving a value.
  bool measures_cost = false;    // What the stops cost is then left out.

  static Stops everywhere(int layers, bool waits);
};

/// A layer has the time since the stop before it.
using Laps = msg::PassedTogether;

/// It throws if the graphs do not name their blocks.
Laps time_with_stops(const Stops& stops, const Work& work);
double time_plainly(const Work& work);
/// The tokens of `work` take their places in the cache, but nothing is computed.
void skip(const Work& work);

/// Like `skip`, but it has the kernel map the memory that the work would write. That must be the
/// CPU's.
void map_memory_of(const Work& work);
/// Whether the device would take a product of `work` from the CPU, were its weights there.
bool would_take_products(Device device, const Work& work);

}  // namespace shardprof::llama

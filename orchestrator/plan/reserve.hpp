// The memory that a plan leaves free on a device, for what no profile shows: other programs, the
// kernels that load later, and what the plan's consumer holds back.
#pragma once

#include "orchestrator/plan/cost_model.hpp"

namespace shardprof {

/// llama.cpp's own `--fit` leaves so much on every device.
constexpr double llama_reserve_bytes = 1 << 30;

struct Reserve {
  std::optional<double> asked_bytes;  // in place of the usual amount, for memory that was detected
  std::string consumer;

  /// For a device like that of the profile, with so much memory.
  double bytes_of(double memory_bytes, bool is_detected, const Results& profile) const;
  /// Takes it off the capacity's memory.
  void keep_in(Capacity& capacity, bool is_detected, const Results& profile) const;
};

/// Returns what the consumer holds back beyond the capacity's reserve, for its ranks and sequences.
double further_reserve(const std::string& consumer, const Results& profile,
                       const Capacity& capacity, int ranks, int sequences);

/// The end of a message about memory that is lacking. Empty if no host keeps a reserve.
std::string describe_reserves(const Problem& problem);

}  // namespace shardprof

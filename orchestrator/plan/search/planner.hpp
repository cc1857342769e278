// Chooses the cuts, the hosts and their order. It reads no clock and no file.
#pragma once

#include <functional>

#include "orchestrator/plan/cost_model.hpp"

namespace shardprof {

/// Of `exact_search_size`.
constexpr double largest_exact_search = 2e10;

struct Plan {
  Stages stages;  // empty if none was found
  /// Only where the search was not exact: no plan takes less, as its bottleneck or by
  /// whatever else was to be least. It is infinite if there
  /// is proven to be none.
  std::optional<double> bound_s;
  /// Partitions that the profile cannot tell from it.
  std::vector<Stages> ties;
  bool is_preferred = false;  // to the first of those, which is predicted to be faster
};

/// The problem must have a host.
Plan find_plan(const Problem& problem, double largest_exact = largest_exact_search);

/// Whether a plan is found once every host has that much more memory.
bool fits_with(const Problem& problem, double more_bytes);

/// Gives each host that is allowed as many parts as the next, the hosts of those stages first. The
/// ones that get a part more are the first, or else the last before so many at the end.
Stages split_evenly(const Problem& problem, Stages stages,
                    std::optional<std::size_t> spared_at_end = {});

/// Keeps those stages' hosts in their order, and finds the cuts with the least bottleneck that fit.
/// It is empty if there are none.
Stages cut_in_order(const Problem& problem, Stages stages);

/// The largest number up to `most` that passes a test which only smaller ones pass too; 0 if none
/// from `least` on does.
int largest_where(int least, int most, const std::function<bool(int)>& passes);

/// The same for a context up to `most`, from 2 on. A shorter one need not pass, since llama.cpp's
/// buffers can shrink from one power of two to the next.
int longest_where(int most, const std::function<bool(int)>& passes);

/// For `verify`, which fills the stages that it is given.
std::string describe_more_stages(const Stages& run, const Stages& planned);

/// How the message about a search that found nothing starts.
std::string describe_no_plan(const Plan& plan);

/// The next size above it that prints exactly, so that a user who types it has enough.
double rounded_up(double bytes);

/// For a problem that has no plan: how much more every host needs, rounded up.
double memory_lacking(const Problem& problem);

/// For a problem that has no plan: a further sentence on how many hosts `fits` would be true of, of
/// those listed or with more of one type. Empty if no number would do.
std::string describe_fewest_hosts(const Problem& problem,
                                  const std::function<bool(const Problem&)>& fits);

/// Why a problem has no plan: the layers that fit nowhere, or else the memory that is lacking.
/// `names` has one for each layer, which may be empty.
std::string explain_obstacle(const Problem& problem, const std::vector<std::string>& names);

/// Throws if every plan would put a layer on a host that was too small to measure it.
void refuse_if_unmeasured(const Problem& problem);

}  // namespace shardprof

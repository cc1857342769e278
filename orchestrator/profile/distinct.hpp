// Measuring only a few of the layers that do the same work.
//
// Layers with the same graph, shapes and types form a class. The first few of each are measured,
// and the other rows copy those in turn. A layer that follows one which is left out gets the
// outputs of an earlier layer of that one's class. So few layers would keep their weights in the
// cache, as those of a long stage do not, so another process evicts them before each round.
#pragma once

#include "orchestrator/profile/job.hpp"
#include "orchestrator/profile/setup.hpp"
#include "orchestrator/results/store.hpp"

namespace shardprof {

/// For each layer, the first that has the same graph, shapes and types.
using LayerClasses = std::map<int, int>;

/// By the flag, else if the weights exceed `capacity`, in training with their state, or if
/// `earlier` was measured so. Says why.
bool wants_distinct(std::optional<bool> flag, const ProfileSetup& setup, const Footprint& capacity,
                    const Results* earlier, Console& console);
/// Whether some of their layers were not measured themselves. They may be null.
bool repeats_rows(const Results* results);

/// From the first layer that has an input to the last that is chosen. Where the manifest has no
/// shapes, one layer of each class is run to find them.
LayerClasses find_classes(const ProfileSetup& setup, Executor& executor);

/// Takes out the jobs of the layers that need not be measured, and returns those layers. The
/// finished rows of `earlier` count as measured. With `enough_bytes`, each class keeps its share of
/// so many weights, and at least one layer.
std::set<int> thin_out(std::vector<Job>& jobs, const LayerClasses& classes,
                       const LayerFolder& model, const Results* earlier,
                       std::optional<std::uint64_t> enough_bytes = {});

/// Returns the size of the device's caches, which for an accelerator is a guess on the high side.
std::uint64_t device_cache_bytes(bool is_accelerated);

/// Returns how many weights it takes to push all others out of the device's caches.
std::uint64_t bytes_beyond_caches(bool is_accelerated);

/// For a GGUF file. Saves the rows that the results of another file of the same model have for
/// layers with the same work, as far as the store lacks any for that work.
void borrow_from_relative(const fs::path& relative, const ProfileSetup& setup, Spawner& spawner,
                          ResultsStore& store);

/// For each layer that is not among `run`, an earlier one of its class, whose outputs will do.
std::map<int, int> find_stand_ins(const LayerClasses& classes, const std::set<int>& run);

/// How much must pass through the caches in each round, in place of the layers that are not run.
std::uint64_t bytes_to_evict(const LayerFolder& model, const std::vector<Job>& jobs,
                             bool is_accelerated, const Budget& budget);

/// Gives those layers the rows of the measured ones of their classes, and brings the rows that are
/// already `same_as` another up to date.
void copy_rows(const std::set<int>& skipped, const LayerClasses& classes, const LayerFolder& model,
               ResultsStore& store);

}  // namespace shardprof

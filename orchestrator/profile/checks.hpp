// What a sweep refuses or points out, before and after it measures.
#pragma once

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/profile/job.hpp"
#include "orchestrator/profile/setup.hpp"
#include "orchestrator/profile/sweep.hpp"
#include "orchestrator/results/store.hpp"

namespace shardprof {

// What a sweep refuses, points out or marks before it measures its jobs.

void check_ranges(const Modes& modes, const LayerRange& layers);

/// Throws if one layer's cache alone is more than this machine has.
void check_room_for_cache(const std::vector<Job>& jobs, const LayerFolder& model,
                          const Budget& budget);

/// Those of the layers that the sweep will load, and of no others. Throws if one cannot be had.
void fetch_weights_for(const std::vector<Job>& jobs, const ProfileSetup& setup,
                       const SweepSettings& settings, Console& console);

/// The rule, capped so that the file stays within the limit on samples.
StoppingRule rule_within_limits(const std::vector<Job>& jobs, StoppingRule rule, bool force,
                                const Results& now, const ResultsStore& store);

/// Of what on this machine makes times unsure. `now` describes this run.
void warn_of_machine(const Results& now, Console& console);

/// `now` describes this run, and `earlier` is the file, if there is one.
void check_jobs(const std::vector<Job>& jobs, bool force, const Results& now,
                const Results* earlier, Console& console);

/// For --force: marks the file's rows of these jobs as ones to measure again.
void outdate_rows_of(const std::vector<Job>& jobs, ResultsStore& store);

/// Points out what makes a finished sweep's figures less sure.
void remark_on_jobs(const std::vector<Job>& jobs, int layers, Console& console);
/// The same for what the jobs' rows show, which need not be stored beside them.
void remark_on_rows(const std::vector<Job>& jobs, const Results& results, const StoppingRule& rule,
                    Console& console);

/// Says what it could not reach, and how to.
void report_blocked(const std::vector<Job>& jobs, Console& console);

}  // namespace shardprof

#include "orchestrator/sweep/row_extras.hpp"

#include <fmt/format.h>

#include "orchestrator/io/numbers.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/sweep/input_chain.hpp"
#include "orchestrator/sweep/progress.hpp"
#include "orchestrator/trace/pass_operators.hpp"

namespace shardprof {
namespace {

/// Calls `visit` with each finished row of the job, and whether it is that of a layer.
template <typename Visit>
void for_each_row(const Results* results, const Job& job, const Visit& visit) {
  for (const bool as_layer : {true, false}) {
    if (results == nullptr || !(as_layer ? job.as_layer : job.as_range)) continue;
    const Rows& rows = as_layer ? results->layer_rows : results->range_rows;
    const auto row = rows.find(job.range);
    if (row != rows.end() && row->second.is_finished()) visit(row->second, as_layer);
  }
}

}  // namespace

class RowExtras::BackwardObserver final : public SweepObserver {
 public:
  BackwardObserver(RowExtras& owner, Progress& progress) : owner_(owner), progress_(progress) {}

  void starting(const Step& step) override { progress_.show(step); }
  void measured(const Job& /*job*/) override {}
  void over_budget(const LayerRange& /*range*/, const Footprint& /*needed*/) override {}
  void failed(const LayerRange& range, const std::string& cause) override {
    owner_.fail(range, "backward pass", cause);
  }
  void finished(const Job& job) override {
    if (!job.backward_failure.empty()) {
      failed(job.range, job.backward_failure);
      return;
    }
    if (job.loaded.looks_frozen) {
      owner_.console_.warning(
          "a layer has weights but no parameters, as if frozen, so its backward time lacks their "
          "gradients; profile the model before torch.jit.freeze");
    }
    owner_.change_rows(job, [&](Insight& insight) {
      insight.backward_s = summarise(job.samples.total_s).p50;
      insight.saved_bytes = job.memory.saved_bytes;
    });
  }

 private:
  RowExtras& owner_;
  Progress& progress_;
};

std::vector<Job> RowExtras::jobs_where(const std::function<bool(const Insight&)>& test) const {
  std::vector<Job> jobs;
  for (const Job& job : chosen_) {
    bool passes = false;
    for_each_row(store_.saved(), job, [&](const Row& row, bool) { passes |= test(row.insight); });
    if (passes) jobs.push_back(job);
  }
  return jobs;
}

bool RowExtras::lacks_operators(const Insight& insight) const {
  const auto& known = insight.operators;
  return extras_.operators > 0 &&
         (!known || known->top.size() < std::min<std::size_t>(extras_.operators, known->count));
}

void RowExtras::inspect(const std::map<int, SharedBundle>& inputs, ProcessExecutor& executor) {
  std::vector<Job> jobs = jobs_where([&](const Insight& insight) {
    return extras_.traced || lacks_operators(insight) ||
           (extras_.tensors && insight.tensors.empty());
  });
  if (jobs.empty()) return;
  console_.note("inspecting " + counted(std::ssize(jobs), "row"));
  std::ranges::stable_sort(jobs, {}, &Job::range);
  InputChain chain(inputs);
  std::vector<int> starts(jobs.size());  // of the jobs that are left, the next one last
  std::ranges::transform(jobs, starts.rbegin(), [](const Job& job) { return job.range.first; });
  const auto inspect_one = [&](const Job& job) {
    chain.keep_for(starts);
    const SharedBundle given = chain.make(job.range.first, [&](int layer, const Bundle& bundle) {
      return executor.start({layer, layer}, bundle)->pass({.publish = true}).published;
    });
    const msg::Inspected found = executor.inspect(
        job.range, *given, extras_.traced || extras_.operators > 0, extras_.tensors);
    change_rows(job, [&](Insight& insight) {
      if (lacks_operators(insight)) {
        insight.operators = summarise_operators(found.events, extras_.operators);
      }
      if (extras_.tensors) insight.tensors = found.tensors;
    });
  };
  has_worked_ = true;
  pacer_.saving([&] {
    for (const Job& job : jobs) {
      if (console_.style().terminal) console_.set_status("inspecting " + to_string(job.range));
      try {
        inspect_one(job);
      } catch (const WorkerFailure& failure) {
        fail(job.range, "inspection", failure.what());
      }
      starts.pop_back();
    }
  });
}

void RowExtras::time_backward(const std::map<int, SharedBundle>& inputs,
                              const SweepSettings& settings, ProcessExecutor& executor) {
  std::vector<Job> jobs =
      jobs_where([&](const Insight& insight) { return extras_.backward && !insight.backward_s; });
  if (jobs.empty()) return;
  console_.note("timing the backward pass of " + counted(std::ssize(jobs), "row"));
  executor.go_backward();
  Progress progress(jobs, settings.rule, console_);
  BackwardObserver observer(*this, progress);
  has_worked_ = true;
  pacer_.saving([&] { run_sweep(jobs, inputs, settings, executor, observer); });
}

void RowExtras::change_rows(const Job& job, const std::function<void(Insight&)>& change) {
  for_each_row(store_.saved(), job, [&](Row row, bool as_layer) {
    change(row.insight);
    store_.put({.rows = {{job.range, as_layer, std::move(row)}}});
  });
  pacer_.note_change();
  pacer_.save_if_due();
}

void RowExtras::fail(const LayerRange& range, const std::string& what, const std::string& cause) {
  ++failures_;
  console_.error(fmt::format("the {} of {} failed: {}", what, to_string(range), cause));
}

}  // namespace shardprof

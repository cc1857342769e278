#include "orchestrator/profile/row_extras.hpp"

#include <algorithm>

#include "orchestrator/base/units.hpp"
#include "orchestrator/profile/checks.hpp"
#include "orchestrator/profile/recorder.hpp"
#include "orchestrator/results/operators.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

/// Null unless the job has a finished row in that list.
const Row* finished_row(const ResultsStore& store, const Job& job, bool as_layer) {
  if (store.saved() == nullptr || !(as_layer ? job.as_layer : job.as_range)) return nullptr;
  const Rows& rows = as_layer ? store.saved()->layer_rows : store.saved()->range_rows;
  const auto row = rows.find(job.range);
  return row != rows.end() && row->second.is_finished() && !row->second.same_as ? &row->second
                                                                                : nullptr;
}

/// Those with a finished row that passes the test.
std::vector<Job> jobs_where(std::vector<Job> jobs, const ResultsStore& store,
                            const std::function<bool(const Insight&)>& test) {
  std::erase_if(jobs, [&](const Job& job) {
    return std::ranges::none_of(std::array{true, false}, [&](bool as_layer) {
      const Row* row = finished_row(store, job, as_layer);
      return row != nullptr && test(row->insight);
    });
  });
  return jobs;
}

Recorder::Hooks adding(const char* addition, ResultsStore& store,
                       const std::function<void(const Job&, Insight&)>& change) {
  return {.make_row = [&store, change](const Job& job, bool as_layer) -> std::optional<Row> {
            const Row* saved = finished_row(store, job, as_layer);
            if (saved == nullptr) return std::nullopt;
            Row row = *saved;
            change(job, row.insight);
            return row;
          },
          .save = [&store](RowUpdates updates) { store.save(std::move(updates)); },
          .addition = addition};
}

bool lacks_operators(const Extras& extras, const Insight& insight) {
  const auto& known = insight.operators;
  return extras.operators > 0 &&
         (!known || known->top.size() < std::min<std::size_t>(extras.operators, known->count));
}

/// Returns the number of failures.
int inspect_rows(const Extras& extras, std::vector<Job>& jobs, InputChain chain,
                 const Budget& budget, ProcessExecutor& executor, ResultsStore& store,
                 Console& console) {
  console.note("inspecting " + counted(std::ssize(jobs), "row"));
  std::ranges::stable_sort(jobs, {}, &Job::range);
  std::map<const Job*, Insight> found;
  const auto change = [&](const Job& job, Insight& insight) {
    if (lacks_operators(extras, insight)) insight.operators = found.at(&job).operators;
    if (extras.tensors) insight.tensors = found.at(&job).tensors;
  };
  const StoppingRule no_rule;
  Recorder recorder(jobs, no_rule, adding("inspection", store, change), Progress::Lines::none,
                    console);

  std::vector<int> starts(jobs.size());  // of the jobs that are left, the next one last
  std::ranges::transform(jobs, starts.rbegin(), [](const Job& job) { return job.range.first; });
  const auto inspect = [&](Job& job) {
    chain.keep_for(starts);
    const SharedBundle given = chain.make(job.range.first, [&](int layer, const Bundle& bundle) {
      return store.saved()->is_too_large(layer) ||
                     !budget.holds(executor.expected_weights_bytes({layer, layer}))
                 ? executor.make_up_outputs(layer, job.workload, bundle)
                 : outputs_of(layer, job.workload, bundle, executor);
    });
    if (!given) throw WorkerFailure("a layer before it is too large to give it its input");
    const msg::Inspected seen = executor.inspect(
        job.range, job.workload, *given, extras.traced || extras.operators > 0, extras.tensors);
    found[&job] = {.operators = summarise_operators(seen.events, extras.operators),
                   .tensors = seen.tensors};
    job.state = Job::State::done;
    recorder.finished(job);
  };
  recorder.record([&] {
    for (Job& job : jobs) {
      if (console.style().terminal) console.set_status("inspecting " + to_string(job.range));
      try {
        inspect(job);
      } catch (const WorkerFailure& failure) {
        recorder.failed({job.range, failure.what()});
      }
      recorder.save_if_overdue();
      starts.pop_back();
    }
  });
  return recorder.failures();
}

int time_backward(std::vector<Job>& jobs, const std::map<int, SharedBundle>& inputs,
                  const SweepSettings& settings, Executor& executor, ResultsStore& store,
                  Console& console) {
  console.note("timing the backward pass of " + counted(std::ssize(jobs), "row"));
  for (Job& job : jobs) job.workload.kind = Workload::Kind::backward;
  const auto change = [&](const Job& job, Insight& insight) {
    insight.backward_s = summarise(job.counted_samples().total_s).p50;
    insight.saved_bytes = job.memory.saved_bytes;
    if (!job.loaded.looks_frozen) return;
    console.warning(
        "a layer has weights but no parameters, as if frozen, so its backward time lacks their "
        "gradients; profile the model before torch.jit.freeze");
  };
  Recorder recorder(jobs, settings.rule, adding("backward pass", store, change),
                    Progress::Lines::few, console);
  recorder.record([&] { run_sweep(jobs, inputs, settings, executor, recorder); });
  return recorder.failures();
}

}  // namespace

ExtrasOutcome add_extras(const Extras& extras, const std::vector<Job>& chosen,
                         const ProfileSetup& setup, const SweepSettings& settings,
                         ProcessExecutor& executor, ResultsStore& store, Console& console) {
  const std::map<int, SharedBundle>& inputs = setup.inputs;
  std::vector<Job> inspected = jobs_where(chosen, store, [&](const Insight& insight) {
    return extras.traced || lacks_operators(extras, insight) ||
           (extras.tensors && insight.tensors.empty());
  });
  std::vector<Job> backward = jobs_where(chosen, store, [&](const Insight& insight) {
    return extras.backward && !insight.backward_s;
  });
  for (const std::vector<Job>* jobs : {&inspected, &backward})
    fetch_weights_for(*jobs, setup, settings, console);
  ExtrasOutcome outcome{inspected.size() + backward.size()};
  if (!inspected.empty())
    outcome.failures += inspect_rows(extras, inspected, InputChain(inputs, settings.stand_ins),
                                     settings.budget, executor, store, console);
  if (!backward.empty())
    outcome.failures += time_backward(backward, inputs, settings, executor, store, console);
  return outcome;
}

}  // namespace shardprof

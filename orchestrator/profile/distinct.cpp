#include "orchestrator/profile/distinct.hpp"

#include <fmt/format.h>
#include <numeric>

#include "orchestrator/base/machine.hpp"
#include "orchestrator/base/stored.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/profile/input_chain.hpp"
#include "orchestrator/results/curves.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {
namespace {

std::string text_of(const BundleLayout& layout) {
  return join(layout.table, " ", [](const TensorLayout& tensor) {
    return tensor.dtype + to_string(tensor.sizes) + to_string(tensor.strides);
  });
}

std::vector<std::string> work_of(const LayerFolder& model, const LayerRange& range,
                                 Executor& executor) {
  std::vector<int> layers(range.size());
  std::iota(layers.begin(), layers.end(), range.first);
  if (!model.manifest.gguf) return executor.describe_work(layers);
  std::vector<std::string> texts;
  texts.reserve(layers.size());
  for (const int layer : layers)
    texts.push_back(described_work(model.layer(layer)) + model.layer(layer).work);
  return texts;
}

/// Each process has its own luck with memory, which a few of them even out. Large layers have less.
std::size_t few_of(std::size_t members, std::uint64_t weights_bytes) {
  constexpr std::uint64_t large_bytes = 500'000'000;
  const std::size_t few = weights_bytes < large_bytes ? 4 : weights_bytes < 2 * large_bytes ? 2 : 1;
  return std::min(few, (members + 1) / 2);
}

std::map<int, std::vector<int>> members_of(const LayerClasses& classes) {
  std::map<int, std::vector<int>> members;
  for (const auto& [layer, first] : classes) members[first].push_back(layer);
  return members;
}

bool is_measured(int layer, const Results* results) {
  const Row* row = results != nullptr ? results->layer_row(layer) : nullptr;
  return row != nullptr && row->is_finished() && !row->same_as;
}

Row row_like(int source, int layer, const LayerFolder& model, const Results& results) {
  const LayerInfo& own = model.layer(layer);
  Row row = as_measured(*results.layer_row(source));
  if (auto& operators = row.insight.operators) {
    for (Operator& op : operators->top) {
      op.module =
          op.module.starts_with(row.name) ? own.name + op.module.substr(row.name.size()) : "";
    }
  }
  row.same_as = source;
  row.name = own.name;
  row.heaviest_module = own.heaviest_module;
  row.shared_weights = own.shared_weights;
  row.host.clear();
  row.other = {};
  return own.model_weights ? with_model_weights(std::move(row), *own.model_weights) : row;
}

/// The weights with their gradients, their float32 copy and the optimiser's state. A manifest does
/// not say which weights are frozen, so all are taken to be trained.
std::uint64_t with_training_state(std::uint64_t weights_bytes, const Results& description) {
  const bool has_copy = description.dtype.ends_with("float16");
  const std::uint64_t exact_bytes = has_copy ? 2 * weights_bytes : weights_bytes;
  const bool has_moments = description.workload().optimizer == Optimizer::adamw;
  return 2 * weights_bytes + (has_copy ? exact_bytes : 0) + (has_moments ? 2 * exact_bytes : 0);
}

}  // namespace

bool wants_distinct(std::optional<bool> flag, const ProfileSetup& setup, const Footprint& capacity,
                    const Results* earlier, Console& console) {
  if (flag) return *flag;
  if (setup.model.manifest.gguf && setup.model.manifest.gguf->is_header_only) return true;
  const auto exceeds = [&](std::uint64_t bytes, const char* what, std::uint64_t room) {
    if (bytes <= room) return false;
    console.note(fmt::format(
        "the model's {} of {} do not fit in {} of memory, so only a few of each kind of layer "
        "are measured, as with --distinct; --no-distinct measures all",
        format_bytes(static_cast<double>(bytes)), what, format_bytes(static_cast<double>(room))));
    return true;
  };
  const std::uint64_t bytes = setup.model.weights_bytes(setup.layers);
  if (exceeds(bytes, "weights", std::min(capacity.host_bytes, capacity.device_bytes))) return true;
  if (setup.description.training &&
      exceeds(with_training_state(bytes, setup.description),
              "weights, gradients and optimiser's state",
              capacity.device_bytes == no_limit ? capacity.host_bytes : capacity.device_bytes)) {
    return true;
  }
  return repeats_rows(earlier);
}

bool repeats_rows(const Results* results) {
  return results != nullptr && std::ranges::any_of(results->layer_rows, [](const auto& entry) {
           return entry.second.same_as.has_value();
         });
}

LayerClasses find_classes(const ProfileSetup& setup, Executor& executor) {
  const int first = setup.inputs.begin()->first;
  const std::vector<std::string> hashes =
      work_of(setup.model, {first, setup.layers.last}, executor);

  const bool has_shapes = !setup.model.layer(first).outputs.empty();
  LayerClasses classes;
  std::map<std::string, int> firsts;
  std::map<int, SharedBundle> outputs;
  SharedBundle input;
  bool follows_trained = first > 1;  // so that it must pass a gradient back
  for (int layer = first; layer <= setup.layers.last; ++layer) {
    if (setup.inputs.contains(layer)) input = setup.inputs.at(layer);
    const std::string& hash = hashes.at(layer - first);
    classes[layer] = layer;
    if (hash.empty() || !input) {
      if (!has_shapes) input = nullptr;
      continue;
    }
    std::string work = has_shapes ? hash : hash + text_of(input->layout);
    if (setup.description.training) {
      work += fmt::format(" {} {} {}", follows_trained, layer == setup.model.size(),
                          yaml::one_line(to_yaml(setup.model.layer(layer).shared_weights)));
      follows_trained = follows_trained || hash.ends_with(msg::HashComputations::trained_mark);
    }
    // Numbers may pass beside the tensors. Given inputs have none, but are wrapped differently.
    if (!has_shapes && !setup.inputs.contains(layer) && !firsts.contains(work))
      work.append(input->layout.structure.begin(), input->layout.structure.end());
    classes[layer] = firsts.try_emplace(work, layer).first->second;
    if (has_shapes) continue;
    try {
      if (classes[layer] == layer)
        outputs[layer] = outputs_of(layer, setup.description.workload(), *input, executor);
    } catch (const WorkerFailure&) {
      outputs[layer] = nullptr;  // the sweep will report it
    }
    input = outputs[classes[layer]];
  }
  return classes;
}

std::set<int> thin_out(std::vector<Job>& jobs, const LayerClasses& classes,
                       const LayerFolder& model, const Results* earlier,
                       std::optional<std::uint64_t> enough_bytes) {
  std::map<int, const Job*> wanted;
  for (const Job& job : jobs) {
    if (job.as_layer) wanted[job.range.first] = &job;
  }
  std::set<int> skipped;
  for (auto& [first, members] : members_of(classes)) {
    std::erase_if(members, [&](int layer) {
      return !wanted.contains(layer) && !is_measured(layer, earlier);
    });
    const auto is_settled = [&](int layer) {
      return !wanted.contains(layer) || wanted[layer]->as_range || !wanted[layer]->samples.empty();
    };
    std::size_t count = std::ranges::count_if(members, is_settled);
    const std::size_t few =
        enough_bytes ? 1 + members.size() * *enough_bytes / model.weights_bytes({1, model.size()})
                     : few_of(members.size(), model.layer(first).weights_bytes);
    for (const int layer : members) {
      if (!is_settled(layer) && ++count > few) skipped.insert(layer);
    }
  }
  std::erase_if(jobs,
                [&](const Job& job) { return job.as_layer && skipped.contains(job.range.first); });
  return skipped;
}

std::map<int, int> find_stand_ins(const LayerClasses& classes, const std::set<int>& run) {
  std::map<int, int> stand_ins;
  std::map<int, int> latest;  // by class
  for (const auto& [layer, first] : classes) {
    if (layer == first || run.contains(layer)) {
      latest[first] = layer;
    } else {
      stand_ins[layer] = latest.at(first);
    }
  }
  return stand_ins;
}

std::uint64_t device_cache_bytes(bool is_accelerated) {
  constexpr std::uint64_t large_cache_bytes = 128'000'000;
  return is_accelerated ? large_cache_bytes
                        : cpu_cache_bytes(allowed_cpus()).value_or(large_cache_bytes);
}

std::uint64_t bytes_beyond_caches(bool is_accelerated) {
  // Caches keep a share of what is streamed through them, so it takes many times their size.
  constexpr std::uint64_t times_the_caches = 12;
  return times_the_caches * device_cache_bytes(is_accelerated);
}

std::uint64_t bytes_to_evict(const LayerFolder& model, const std::vector<Job>& jobs,
                             bool is_accelerated, const Budget& budget) {
  if (budget.most_workers < 2) return 0;
  std::uint64_t left_out = model.weights_bytes({1, model.size()});
  for (const Job& job : jobs) left_out -= std::min(left_out, model.weights_bytes(job.range));
  return std::min({left_out, bytes_beyond_caches(is_accelerated), budget.memory.host_bytes / 2,
                   budget.memory.device_bytes / 2});
}

void borrow_from_relative(const fs::path& relative, const ProfileSetup& setup, Spawner& spawner,
                          ResultsStore& store) {
  const std::string attention = setup.description.settings.flash_attention.text();
  Results theirs = read_results(relative);
  if (attention != "both") theirs = with_attention(std::move(theirs), attention == "on");
  if (theirs.measured_workloads() != setup.description.measured_workloads() ||
      theirs.settings.flash_attention.text() != attention)
    return;
  const Manifest other =
      spawner.start()->ask(msg::DescribeModel{theirs.settings.model_path.text()}).manifest;
  // The embedding is left out, since its job is the one that brings the trial.
  std::multimap<std::string, int> offered;
  for (int layer = 2; layer <= std::ssize(other.layers); ++layer) {
    if (is_measured(layer, &theirs)) offered.emplace(other.layers[layer - 1].work, layer);
  }
  for (int layer = 2; layer <= setup.model.size() && store.saved() != nullptr; ++layer) {
    if (store.saved()->layer_row(layer) != nullptr) offered.erase(setup.model.layer(layer).work);
  }
  RowUpdates updates{.warnings = theirs.warnings};
  for (int layer = 2; layer <= setup.model.size(); ++layer) {
    const auto source = offered.find(setup.model.layer(layer).work);
    if (source == offered.end()) continue;
    Row row = row_like(offered.extract(source).mapped(), layer, setup.model, theirs);
    row.same_as.reset();
    row.group.reset();
    updates.rows.push_back({{layer, layer}, true, std::move(row)});
  }
  if (!updates.rows.empty()) store.save(std::move(updates));
}

void copy_rows(const std::set<int>& skipped, const LayerClasses& classes, const LayerFolder& model,
               ResultsStore& store) {
  if (store.saved() == nullptr) return;
  const Results& results = *store.saved();
  RowUpdates updates;
  std::map<int, int> sources;
  for (const auto& [range, row] : results.layer_rows) {
    if (row.same_as && !row.outdated && is_measured(*row.same_as, &results))
      sources[range.first] = *row.same_as;
  }
  for (const auto& [first, members] : members_of(classes)) {
    std::vector<int> measured;
    std::ranges::copy_if(members, std::back_inserter(measured),
                         [&](int layer) { return is_measured(layer, &results); });
    // The first follows other work, and so alone finds its code out of the caches.
    if (measured.size() > 2) measured.erase(measured.begin());
    const auto too_large =
        std::ranges::find_if(members, [&](int layer) { return results.is_too_large(layer); });
    std::size_t turn = 0;
    for (const int layer : members) {
      if (!skipped.contains(layer) || sources.contains(layer)) continue;
      if (!measured.empty()) {
        sources[layer] = measured[turn++ % measured.size()];
      } else if (too_large != members.end()) {
        updates.failures.push_back(
            {{layer, layer}, results.failures.at({*too_large, *too_large}).cause, true});
      }
    }
  }
  for (const auto& [layer, source] : sources) {
    Row row = row_like(source, layer, model, results);
    const Row* old = results.layer_row(layer);
    const auto text = [](Row one) {
      one.other = {};
      return yaml::emit(to_yaml(one));
    };
    if (old == nullptr || text(*old) != text(row))
      updates.rows.push_back({{layer, layer}, true, std::move(row)});
  }
  if (!updates.rows.empty() || !updates.failures.empty()) store.save(std::move(updates));
}

}  // namespace shardprof

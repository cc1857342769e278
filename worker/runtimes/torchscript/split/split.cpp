#include "worker/runtimes/torchscript/split/split.hpp"

#include <malloc.h>
#include <nlohmann/json.hpp>
#include <regex>
#include <string>
#include <vector>

#include "common/error.hpp"
#include "common/tensors.hpp"
#include "common/text.hpp"
#include "worker/runtimes/cuts/batch_sizes.hpp"
#include "worker/runtimes/cuts/cuts.hpp"
#include "worker/runtimes/torchscript/script/script_file.hpp"
#include "worker/runtimes/torchscript/split/layer_files.hpp"
#include "worker/runtimes/torchscript/split/observer.hpp"
#include "worker/runtimes/torchscript/split/operators.hpp"
#include "worker/runtimes/torchscript/split/outliner.hpp"
#include "worker/tensors/error_text.hpp"

namespace shardprof {
namespace {

// What the exporter records beside a model, as an extra file in its archive.

constexpr const char* export_notes_file = "shardprof.json";

struct ExportNotes {
  std::string name;
  std::vector<TensorSpec> inputs;
  std::vector<std::string> cuts;
  std::int64_t batch_size = 0;  // the only one that the model takes; 0 if it takes any
  std::string commit;
  std::vector<std::string> warnings;
  std::string repository;
  std::string config_hash;
  std::string quantisation;
  QuantisedBytes quantised;
  std::map<std::string, std::string> shared_caches;
  bool trains = false;
  Weights weights = Weights::borrowed;  // to run it with
};

TensorSpec parse_input(const nlohmann::json& input) {
  TensorSpec spec{.name = input.value("name", ""),
                  .dtype = input.value("dtype", ""),
                  .limit = input.value("limit", std::int64_t{0})};
  if (input.value("batched", true)) spec.dims.push_back(Dim::batch());
  for (const std::int64_t size : input.at("shape").get<Shape>()) spec.dims.push_back({size});
  return spec;
}

/// Empty text, as from a model saved by other means, gives empty notes.
ExportNotes parse_export_notes(const std::string& text, const std::string& model_path) {
  if (text.empty()) return {};
  try {
    const nlohmann::json json = nlohmann::json::parse(text);
    ExportNotes notes{
        .name = json.value("name", ""),
        .cuts = json.value("cuts", std::vector<std::string>{}),
        .batch_size = json.value("batch_size", std::int64_t{0}),
        .commit = json.value("commit", ""),
        .warnings = json.value("warnings", std::vector<std::string>{}),
        .repository = json.value("repository", ""),
        .config_hash = json.value("config_hash", ""),
        .quantisation = json.value("quantisation", ""),
        .quantised = json.value("quantised_bytes", QuantisedBytes{}),
        .shared_caches = json.value("shared_caches", std::map<std::string, std::string>{}),
        .trains = json.value("training", false)};
    if (json.value("stand_ins", false)) notes.weights = Weights::stand_ins;
    for (const nlohmann::json& input : json.value("inputs", nlohmann::json::array())) {
      notes.inputs.push_back(parse_input(input));
    }
    return notes;
  } catch (const nlohmann::json::exception& error) {
    throw Error(model_path + " holds a " + export_notes_file + " that cannot be read (" +
                error.what() + "); export the model again");
  }
}

/// Runs `action`, and turns whatever LibTorch throws into one line.
template <typename Action>
auto explaining_errors(const std::string& model_path, const Action& action) {
  try {
    return action();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw Error(c10::str("cannot split ", model_path, ": ", cause_of(error)));
  }
}

std::string shapes_of(const std::vector<TensorSpec>& specs) {
  return join(specs, ", ", [](const TensorSpec& spec) { return to_string(spec.dims); });
}

Error rejection(const msg::Split& request, const ExportNotes& notes, const ModelInputs& inputs,
                const Trace& trace) {
  static const std::regex of_inputs(
      "shape|size|dim|channel|type|index|range|broadcast|match|expected|samples",
      std::regex::icase);
  const bool is_as_exported = shapes_of(notes.inputs) == shapes_of(inputs.specs());
  if (!trace.failure.empty() && !std::regex_search(trace.failure, of_inputs) &&
      (is_as_exported || notes.inputs.empty())) {
    return Error{c10::str(request.model, " fails on ", to_string(trace.inputs), ": ",
                          explain_failure(trace))};
  }
  std::string fix = request.inputs_file.empty()
                        ? "give each input's shape with -s, without the batch"
                        : "check the arrays in " + request.inputs_file;
  if (!notes.inputs.empty() && !is_as_exported) {
    fix = c10::str("it was exported for ", shapes_of(notes.inputs), ", so ", fix);
  }
  return Error{c10::str(request.model, " does not take ", to_string(trace.inputs), ": ",
                        explain_failure(trace), "; ", fix)};
}

BatchSizes try_inputs(const FlatModel& model, const ModelInputs& inputs, const ExportNotes& notes) {
  const Observer observer(model, inputs);
  if (notes.batch_size > 0) {
    BatchSizes sizes{.trace = observer.run(notes.batch_size)};
    if (sizes.trace.finished()) sizes.usable = {notes.batch_size};
    return sizes;
  }
  return find_batch_sizes(
      {.run = [&](std::int64_t size) { return observer.run(size); },
       .mixes_samples = [&](std::int64_t size) { return observer.mixes_samples(size); }},
      inputs.file_batch_size());
}

bool is_batched(const TensorSpec& spec) {
  return !spec.dims.empty() && spec.dims[0].follows_batch();
}

/// The specs with other choices of arrays that are not resized, those with fewer first. The first
/// array always is the batch.
std::vector<std::vector<TensorSpec>> with_arrays_left_whole(const ModelInputs& inputs) {
  constexpr std::size_t most_choices = 32;
  std::vector<std::vector<TensorSpec>> choices = {inputs.specs()};
  std::vector<std::size_t> next = {static_cast<std::size_t>(
      std::ranges::find_if(inputs.specs(), is_batched) - inputs.specs().begin() + 1)};
  for (std::size_t from = 0; from < choices.size() && choices.size() < most_choices; ++from) {
    for (std::size_t i = next[from]; i < inputs.specs().size(); ++i) {
      if (!is_batched(inputs.specs()[i])) continue;
      std::vector<TensorSpec> choice = choices[from];
      choice[i].dims[0] = {.size = inputs.file_batch_size()};
      choices.push_back(std::move(choice));
      next.push_back(i + 1);
    }
  }
  choices.erase(choices.begin());
  return choices;
}

/// For a model that takes a file's arrays at one batch size or none, which may be the file's doing.
/// Replaces `inputs` if another reading of the file works.
BatchSizes reconsider_file(const msg::Split& request, const FlatModel& model,
                           const ExportNotes& notes, ModelInputs& inputs, BatchSizes sizes) {
  const std::int64_t given = inputs.file_batch_size();
  const Trace as_given = Observer(model, inputs).run(given);
  const std::int64_t size = sizes.usable.empty() ? 0 : sizes.usable.front();
  // An array that is not resized may be what holds the model to that size.
  const auto whole_rows = [](const TensorSpec& spec) {
    return spec.dims.empty() || is_batched(spec) ? 0 : spec.dims[0].size;
  };
  if (!as_given.finished() &&
      (size == 0 || std::ranges::count(inputs.specs(), size, whole_rows) > 0)) {
    throw rejection(request, notes, inputs, as_given);
  }
  const auto holder = std::ranges::find_if(inputs.specs(), [&](const TensorSpec& spec) {
    return size > 0 && whole_rows(spec) > 0 && whole_rows(spec) % size == 0;
  });
  if (holder != inputs.specs().end()) {
    sizes.warning = c10::str("unless the input ", holder->name, " should grow with the batch, ",
                             "which takes one row for each sample, ", sizes.warning);
  }
  if (!as_given.finished()) return sizes;
  // An array may have as many rows as there are samples by chance.
  for (const std::vector<TensorSpec>& specs : with_arrays_left_whole(inputs)) {
    ModelInputs other = inputs_of(model.module, request.inputs_file, {}, specs, "");
    if (!Observer(model, other).run(given == 2 ? 3 : 2).finished()) continue;
    BatchSizes found = try_inputs(model, other, notes);
    if (found.usable.size() < 2) continue;
    inputs = std::move(other);
    return found;
  }
  return sizes;
}

/// Throws if the model does not take the inputs at any batch size.
BatchSizes settle_inputs(const msg::Split& request, const FlatModel& model,
                         const ExportNotes& notes, ModelInputs& inputs) {
  BatchSizes sizes = try_inputs(model, inputs, notes);
  if (sizes.usable.size() < 2 && inputs.file_batch_size() > 0 && notes.batch_size == 0 &&
      inputs.specs().size() > 1) {
    sizes = reconsider_file(request, model, notes, inputs, std::move(sizes));
  }
  if (sizes.usable.empty()) throw rejection(request, notes, inputs, sizes.trace);
  return sizes;
}

std::vector<std::string> doubts_of_shapes(const msg::Split& request, const ExportNotes& notes,
                                          const ModelInputs& inputs, const Trace& trace) {
  const std::string rows = explain_extra_rows(trace);
  if (rows.empty() || shapes_of(notes.inputs) == shapes_of(inputs.specs())) return {};
  return {c10::str(rows, "; does ", request.inputs_file.empty() ? "-s" : request.inputs_file,
                   " give the shape that the model was built for?")};
}

/// All that is decided before anything is written.
struct Survey {
  Manifest manifest;  // with no layers yet
  ModelInputs inputs;
  std::vector<std::int64_t> batch_sizes;  // to check at; none if the inputs are not known
  std::vector<PlannedLayer> layers;
};

Survey survey_model(const msg::Split& request, const ExportNotes& notes) {
  const jit::Module module = load_script(request.model, notes.weights);
  const auto [dtype, quantised] = weight_types(module);
  Survey survey{
      .manifest = Manifest{.model_name = notes.name,
                           .model_commit = notes.commit,
                           .repository = notes.repository,
                           .config_hash = notes.config_hash,
                           .types = ModelTypes::of(dtype, quantised),
                           .quantisation = notes.quantisation,
                           .shared_caches = notes.shared_caches,
                           .fixed_batch_size = notes.batch_size,
                           .warnings = notes.warnings,
                           .trains = request.trains || notes.trains},
      .inputs = inputs_of(module, request.inputs_file, request.inputs, notes.inputs, dtype)};
  const auto warn = [&](const std::vector<std::string>& lines) {
    std::ranges::copy(lines, std::back_inserter(survey.manifest.warnings));
  };
  warn(survey.inputs.notes());

  const FlatModel model = flatten(module, survey.manifest.trains);
  const Dataflow dataflow(model);
  Outline outline = outline_of(model, dataflow, nullptr);
  const bool as_exported = request.at.empty() && request.granularity.empty();
  const Starts named = cut_at_names(outline, as_exported ? notes.cuts : request.at);
  const Granularity granularity = granularity_of(request.granularity, !named.empty());
  if (!survey.manifest.trains) warn(training_mode_warnings(model));

  if (!survey.inputs.specs().empty()) {
    const BatchSizes sizes = settle_inputs(request, model, notes, survey.inputs);
    if (sizes.usable.size() == 1) survey.manifest.fixed_batch_size = sizes.usable.front();
    if (!sizes.warning.empty()) warn({sizes.warning});
    warn(doubts_of_shapes(request, notes, survey.inputs, sizes.trace));
    survey.batch_sizes = sizes.usable;
    outline = outline_of(model, dataflow, &sizes.trace);
  }
  CutPlan plan = choose_layers(outline, granularity, named);
  warn(plan.warnings);
  survey.layers = std::move(plan.layers);
  return survey;
}

Manifest survey_write_and_check(const msg::Split& request) {
  // Each stage loads the model anew and frees it: running a model may change its state, and its
  // weights must never be held twice.
  const ExportNotes notes =
      parse_export_notes(read_record(request.model, export_notes_file), request.model);
  const LightRuns light_runs;
  Survey survey = survey_model(request, notes);
  Manifest& manifest = survey.manifest;
  manifest.layers = write_layers(
      flatten(load_script(request.model, Weights::unread), manifest.trains), survey.layers,
      read_record(request.model, libraries_record), notes.quantised, request.folder);
  if (!survey.batch_sizes.empty()) {
    check_layers(request.model, request.folder, notes.weights, survey.inputs, survey.batch_sizes,
                 manifest);
  }
  return std::move(manifest);
}

msg::ModuleTree module_tree(const jit::Module& module) {
  const FlatModel model = flatten(module);
  const Outline outline = outline_of(model, Dataflow(model), nullptr);
  msg::ModuleTree tree;
  for (const jit::NameModule& part : module.named_modules()) {
    if (true_name(part.name) != part.name) continue;
    const auto calls_it = [&](const Call& call) {
      return call.module == part.name && !call.implied;
    };
    tree.modules.push_back(
        {.name = part.name,
         .type = part.value.type()->name()->name(),
         .weights_bytes = weights_bytes({part.value}),
         .calls = static_cast<std::uint64_t>(std::ranges::count_if(outline.calls, calls_it)),
         .obstacle = part.name.empty() ? "" : obstacle_before(outline, part.name)});
  }
  return tree;
}

}  // namespace

Manifest split_model(const msg::Split& request) {
  // Left to adapt, glibc moves tensors to its heap, which they fragment by half of a model's size.
  constexpr int own_mapping_bytes = 128 * 1024;
  ::mallopt(M_MMAP_THRESHOLD, own_mapping_bytes);
  return explaining_errors(request.model, [&] { return survey_write_and_check(request); });
}

msg::ModuleTree list_modules(const msg::ListModules& request) {
  return explaining_errors(
      request.model, [&] { return module_tree(load_script(request.model, Weights::unread)); });
}

}  // namespace shardprof

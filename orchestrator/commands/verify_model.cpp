#include "orchestrator/commands/verify_model.hpp"

#include "orchestrator/results/conflicts.hpp"

namespace shardprof {
namespace {

std::vector<std::string> recorded_list(const Results& profile, std::string_view key) {
  return yaml::read_list(profile.settings.section(key), std::mem_fn(&yaml::Node::as_text));
}

ModelSource recorded_source(const VerifyCommand& command, const Results& profile) {
  const fs::path path = command.model.value_or(profile.settings.text_or("model_path", ""));
  if (path.empty()) throw UsageError("the results do not say where the model is; give it with -M");
  if (!command.model && !fs::exists(path)) {
    throw Error(
        "the model is no longer at " + path.string() +
        "; give it with -M, or if it came from -m, repeat that profile command to cache it");
  }
  ModelSource source{.file = path};
  export_if_program(source);
  source.split.granularity = profile.settings.text_or("granularity", "");
  source.split.at = recorded_list(profile, "at");
  return source;
}

}  // namespace

std::vector<std::string> libraries_for(const VerifyCommand& command, const Results& profile) {
  return command.libraries.empty() ? recorded_list(profile, "libraries") : command.libraries;
}

ProfileSetup find_profiled_model(const VerifyCommand& command, const Results& profile,
                                 Spawner& spawner, Console& console) {
  ProfileCommand again{
      .model_name = profile.model_name, .source = recorded_source(command, profile), .force = true};
  if (!command.inputs_file.empty()) {
    again.inputs.file = fs::absolute(command.inputs_file).lexically_normal();
  } else if (const auto first = profile.inputs.find(1); first != profile.inputs.end()) {
    const std::string& file = first->second.file;
    if (!file.empty() && !fs::exists(file)) {
      throw Error("the inputs are no longer at " + file + "; give them with --inputs");
    }
  }
  ProfileSetup setup = set_up_profile(again, profile.batch_size, {}, &profile, spawner, console);
  // Random weights only stand in for others.
  if (command.model && profile.settings.find("random_weights") != nullptr) {
    setup.description.settings.erase("model_hash");
  }
  if (const auto conflicts = find_conflicts(profile, setup.description); !conflicts.empty()) {
    throw Error("this is not what was profiled (" +
                describe_conflicts(conflicts, "the results",
                                   setup.description.settings.text_or("model_path", "")) +
                "); give the profiled model with -M, or profile this one");
  }
  return setup;
}

}  // namespace shardprof

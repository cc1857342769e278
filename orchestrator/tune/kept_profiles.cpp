#include "orchestrator/tune/kept_profiles.hpp"

#include <fmt/format.h>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {
namespace {

std::string folder_name_for(const GenerationRequest& generation) {
  return fmt::format("{}-{}-{}", generation.prompt.value(), generation.gen.value(),
                     generation.users.value());
}

/// Returns what an earlier profile was taken for, if the question lies between its points.
GenerationRequest generation_to_profile(const Generation& asked, const fs::path& model) {
  std::set<fs::path> folders;
  std::ranges::copy(fs::directory_iterator(model), std::inserter(folders, folders.end()));
  for (const fs::path& folder : folders) {
    std::vector<int> counts;
    for (const std::string& word : split(folder.filename().string(), '-'))
      counts.push_back(static_cast<int>(parse_integer(word).value_or(0)));
    if (counts.size() != 3 || counts[0] < asked.prompt || counts[2] < asked.users) continue;
    const Generation earlier{counts[0], counts[1], counts[0] + counts[1], counts[2],
                             asked.positions};
    const auto reaches = [&](const Workload& point) {
      return point.batch >= asked.users && point.context >= asked.prompt + asked.gen;
    };
    if (std::ranges::any_of(joint_workloads_of(earlier), reaches))
      return {earlier.prompt, earlier.gen, {}, earlier.users};
  }
  return {asked.prompt, asked.gen, {}, asked.users};
}

}  // namespace

StoppingRule brief_rule(const TuneRequest& request) {
  return {.iterations = request.iterations, .long_samples = 3, .long_s = 0.3};
}

bool run_brief_profile(const ProfileRequest& request, Console& console) {
  try {
    return run_profile(request, [](const Results& /*results*/) {}, console);
  } catch (const Interrupted&) {
    throw Interrupted(
        "interrupted; all that was measured is kept. Run the same command again, without --force, "
        "to go on");
  }
}

fs::path KeptProfiles::profile_on(const FoundDevice& device, const HeaderCopy& header,
                                  const std::string& name, const fs::path& folder,
                                  const GenerationRequest& generation) {
  const auto path_for = [&](const std::string& attention, const char* ending) {
    return folder / (header.path.stem().string() + "-" + attention + ending);
  };
  const auto may_use = [&](const fs::path& path) {
    return fs::exists(path) && (!request_.force || measured_.contains(path));
  };
  std::string attention = device.host.setup.llama_cpp.value().flash_attention;
  const std::vector<std::string> usable{"both", attention == "off" ? "off" : "on"};
  for (const std::string& own : usable) {
    if (may_use(path_for(own, ".yml"))) return path_for(own, ".yml");
  }
  if (attention == "both" && settled_.contains(header.model.path)) attention = "on";
  const fs::path partial = path_for(attention, ".partial");
  if (request_.force) {
    for (const std::string& own : usable) {
      fs::remove(path_for(own, ".yml"));
      fs::remove(path_for(own, ".partial"));
    }
  }

  const bool is_alone = devices_.size() == 1;
  Brief brief{.compared = is_alone ? Compared::threads : Compared::all};
  std::error_code absent;
  for (const fs::path& other : fs::directory_iterator(folder, absent)) {
    if (other.extension() == ".yml" && may_use(other)) brief.relatives.push_back(other);
  }
  // What repacking gains a CPU depends on the weights' types, but its best threads do not.
  if (!brief.relatives.empty() && (is_alone || device.name != "cpu"))
    brief.trial = read_results(brief.relatives.front()).runtime.llama_cpp;
  ProfileRequest profile{.results = partial,
                         .model = {.name = name,
                                   .source = {.file = header.path, .is_gguf = true},
                                   .generation = generation},
                         .host = device.host,
                         .rule = brief_rule(request_),
                         .distinct = true,
                         .brief = brief};
  profile.host.setup.llama_cpp.value().flash_attention = attention;
  console_.note(fmt::format("measuring {} on {}", name, device.name));
  bool is_whole = false;
  try {
    is_whole = run_brief_profile(profile, console_);
  } catch (const Error& error) {
    if (device.name == "cpu" || profile.host.device_budget_bytes || !is_out_of_memory(error.what()))
      throw;
    console_.note(device.name + " is short of memory, so fewer blocks are loaded at once");
    const Resources& resources = device.resources;
    profile.host.device_budget_bytes =
        whole_bytes((resources.memory_bytes.value() - resources.runtime_bytes.value_or(0)) / 4);
    is_whole = run_brief_profile(profile, console_);
  }
  // A device that is too full for a layer now is tried again next time.
  if (!is_whole) return partial;
  fs::path finished = path_for(attention, ".yml");
  fs::rename(partial, finished);
  measured_.insert(finished);
  return finished;
}

Cluster KeptProfiles::cluster_for(const HeaderCopy& header, const std::string& name) {
  const Generation asked =
      settle(request_.generation,
             {.prompt = default_prompt, .gen = default_gen, .positions = header.positions});
  const UniqueFd lock = open_folder(header.model.path);
  wait_for_lock(lock.get(), Lock::exclusive, told_wait("the profiles of " + name, {}, console_));
  const GenerationRequest generation = generation_to_profile(asked, header.model.path);
  Cluster cluster;
  for (const FoundDevice& device : devices_) {
    // A CPU alone has had a shorter trial.
    const std::string own = device.key + (devices_.size() == 1 ? "-alone" : "");
    cluster.push_back(device.type_with(profile_on(
        device, header, name, header.model.path / folder_name_for(generation) / own, generation)));
  }
  return cluster;
}

}  // namespace shardprof

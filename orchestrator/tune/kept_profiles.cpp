#include "orchestrator/tune/kept_profiles.hpp"

#include <fmt/format.h>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/plan/reserve.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {
namespace {

std::string folder_name_for(const GenerationRequest& generation) {
  return fmt::format("{}-{}-{}", generation.prompt.value(), generation.gen.value(),
                     generation.users.value());
}

/// Returns the profiles' generation that the folder's name tells, if the question lies between
/// their points.
std::optional<GenerationRequest> generation_that_covers(const Generation& asked,
                                                        const fs::path& folder) {
  std::vector<int> counts;
  for (const std::string& word : split(folder.filename().string(), '-'))
    counts.push_back(static_cast<int>(parse_integer(word).value_or(0)));
  if (counts.size() != 3 || counts[0] < asked.prompt || counts[2] < asked.users)
    return std::nullopt;
  const Generation earlier{counts[0], counts[1], counts[0] + counts[1], counts[2], asked.positions};
  const auto reaches = [&](const Workload& point) {
    return point.batch >= asked.users && point.context >= asked.prompt + asked.gen;
  };
  if (std::ranges::none_of(joint_workloads_of(earlier), reaches)) return std::nullopt;
  return GenerationRequest{earlier.prompt, earlier.gen, {}, earlier.users};
}

fs::path profile_path(const fs::path& folder, const HeaderCopy& header,
                      const std::string& attention, const char* ending) {
  return folder / (header.path.stem().string() + "-" + attention + ending);
}

/// Returns the settings of attention whose profiles serve for that device.
std::array<std::string, 2> usable_attentions(const FoundDevice& device) {
  return {"both", device.host.setup.llama_cpp.value().flash_attention == "off" ? "off" : "on"};
}

}  // namespace

StoppingRule brief_rule(const TuneRequest& request) {
  return {.iterations = request.iterations, .joint_rest_s = 0.3};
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

KeptProfiles::KeptProfiles(const TuneRequest& request, std::vector<FoundDevice> devices,
                           Console& console)
    : request_(request), devices_(std::move(devices)), console_(console) {
  for (const FoundDevice& device : std::span(devices_).subspan(1)) {
    const Resources& resources = device.resources;
    const double free_bytes = resources.memory_bytes.value() - resources.runtime_bytes.value_or(0);
    if (free_bytes <= request.reserve_bytes.value_or(llama_reserve_bytes)) {
      leave_out(device, fmt::format("its free {} are no more than the reserve (--reserve)",
                                    format_bytes(free_bytes)));
    }
  }
}

void KeptProfiles::leave_out(const FoundDevice& device, const std::string& cause) {
  left_out_.insert(device.name);
  console_.warning(device.name + " is left out, as " + cause +
                   "; if another program is using it, stop that and ask again");
}

bool KeptProfiles::may_use(const fs::path& results) const {
  return fs::exists(results) && (!request_.force || measured_.contains(results));
}

// A CPU alone has had a shorter trial.
fs::path KeptProfiles::folder_of(const FoundDevice& device, const HeaderCopy& header,
                                 const GenerationRequest& generation) const {
  return header.model.path / folder_name_for(generation) /
         (device.key + (devices_.size() == 1 ? "-alone" : ""));
}

std::optional<fs::path> KeptProfiles::finished_on(const FoundDevice& device,
                                                  const HeaderCopy& header,
                                                  const GenerationRequest& generation) const {
  for (const std::string& attention : usable_attentions(device)) {
    fs::path path = profile_path(folder_of(device, header, generation), header, attention, ".yml");
    if (may_use(path)) return path;
  }
  return std::nullopt;
}

// Longer profiles serve only if nothing is left to measure, and then the shortest of them does.
GenerationRequest KeptProfiles::generation_for(const HeaderCopy& header) const {
  const Generation asked =
      settle(request_.generation,
             {.prompt = default_prompt, .gen = default_gen, .positions = header.positions});
  std::vector<GenerationRequest> finished;
  for (const fs::path& folder : fs::directory_iterator(header.model.path)) {
    const std::optional<GenerationRequest> earlier = generation_that_covers(asked, folder);
    const auto is_known = [&](const FoundDevice& device) {
      return left_out_.contains(device.name) || finished_on(device, header, *earlier);
    };
    if (earlier && std::ranges::all_of(devices_, is_known)) finished.push_back(*earlier);
  }
  if (finished.empty()) return {asked.prompt, asked.gen, {}, asked.users};
  return std::ranges::min(finished, {}, [](const GenerationRequest& one) {
    return std::tuple(one.prompt, one.users, one.gen);
  });
}

fs::path KeptProfiles::profile_on(const FoundDevice& device, const HeaderCopy& header,
                                  const std::string& name, const GenerationRequest& generation) {
  const fs::path folder = folder_of(device, header, generation);
  const auto path_for = std::bind_front(profile_path, folder, header);
  std::string attention = device.host.setup.llama_cpp.value().flash_attention;
  if (attention == "both" && settled_.contains(header.model.path)) attention = "on";
  fs::path partial = path_for(attention, ".partial");
  if (request_.force) {
    for (const std::string& own : usable_attentions(device)) {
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
  const UniqueFd lock = open_folder(header.model.path);
  wait_for_lock(lock.get(), Lock::exclusive, told_wait("the profiles of " + name, {}, console_));
  const GenerationRequest generation = generation_for(header);
  Cluster cluster;
  for (const FoundDevice& device : devices_) {
    if (left_out_.contains(device.name)) continue;
    if (const std::optional<fs::path> kept = finished_on(device, header, generation)) {
      // What was wrong with a measurement is as wrong with every answer from it.
      for (const std::string& warning : read_results(*kept).warnings) {
        const std::string text = "when " + device.name + " was measured, " + warning;
        if (!measured_.contains(*kept) && repeated_.insert(text).second) console_.warning(text);
      }
      cluster.push_back(device.type_with(*kept));
      continue;
    }
    try {
      cluster.push_back(device.type_with(profile_on(device, header, name, generation)));
    } catch (const Error& error) {
      if (device.name == "cpu" || !is_out_of_memory(error.what())) throw;
      leave_out(device, "it has too little memory free to be measured");
    }
  }
  return cluster;
}

}  // namespace shardprof

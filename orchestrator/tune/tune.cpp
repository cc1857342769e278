#include "orchestrator/tune/tune.hpp"

#include <fmt/format.h>

#include "common/hasher.hpp"
#include "orchestrator/base/machine.hpp"
#include "orchestrator/base/output_file.hpp"
#include "orchestrator/base/signals.hpp"
#include "orchestrator/plan/workloads/choose.hpp"
#include "orchestrator/plan/workloads/llama_cpp.hpp"
#include "orchestrator/plan/workloads/serving.hpp"
#include "orchestrator/process/llama_cpp.hpp"
#include "orchestrator/tune/kept_profiles.hpp"
#include "orchestrator/tune/limit.hpp"

namespace shardprof {
namespace {

PlanRequest plan_request_for(Cluster cluster, const TuneRequest& request,
                             const std::string& consumer) {
  return {.saved_hosts = std::move(cluster),
          .reserve_bytes = request.reserve_bytes,
          .cuts_for = consumer,
          .generation = request.generation};
}

/// A failure leaves the answer as it is.
void verify_into(Tuning& tuning, const Pipeline& pipeline, const std::optional<fs::path>& model,
                 const TuneRequest& request, Console& console) {
  const StagingFolder scratch = StagingFolder::temporary();
  const fs::path saved = scratch.path() / "plan.json";
  OutputFile(saved, OutputFile::read_first).replace(plan_json(pipeline));
  console.note("running the plan");
  try {
    tuning.verdict = verify_here(
        {.saved = SavedPlan(saved), .model = model, .timeout_s = request.host.timeout_s}, console);
    if (!tuning.verdict->matches()) tuning.verify_failure = pipeline.describe_mismatch();
  } catch (const Error& error) {
    tuning.verify_failure = error.what();
  }
}

class GgufTuner {
 public:
  GgufTuner(const TuneRequest& request, Console& console)
      : request_(request),
        console_(console),
        profiles_(request, find_llama_devices(request, console), console) {}

  /// It throws only for wrong usage.
  void answer(TunedFile& tuned) {
    try {
      tuned.header = header_of(tuned.file, console_);
      if (has_room_for_weights(tuned)) plan(tuned);
    } catch (const UsageError&) {
      throw;
    } catch (const Error& error) {
      tuned.obstacle = error.what();
      tuned.has_failed = !tuned.obstacle.starts_with("no plan fits");
      tuned.pipeline.reset();
    }
  }

 private:
  bool has_room_for_weights(TunedFile& tuned) const {
    double room_bytes = 0;
    for (const FoundDevice& device : profiles_.devices())
      room_bytes +=
          device.resources.memory_bytes.value() - device.resources.runtime_bytes.value_or(0);
    const auto bytes = static_cast<double>(tuned.header->weights_bytes);
    if (bytes > room_bytes) {
      tuned.obstacle = fmt::format(
          "its weights take {}, and all the devices together have {} free; add a computer with "
          "--rpc, or take a smaller model",
          format_bytes(bytes), format_bytes(std::max(room_bytes, 0.0)));
    }
    return bytes <= room_bytes;
  }

  /// llama-server puts a projector on the first GPU, and would take a server for one. Returns the
  /// flags that it needs for that.
  std::string place_projector(NamedGguf& file, Cluster& cluster) const {
    if (!file.projector) return "";
    if (!request_.has_projector) {
      file.projector.reset();
      return " --no-mmproj";
    }
    const std::vector<FoundDevice>& devices = profiles_.devices();
    const bool has_gpu =
        devices.size() > 1 && !devices[1].is_server() && cluster.size() == devices.size();
    // With -d it cannot be told which of them llama-server would take.
    const bool is_on_gpu = has_gpu && request_.devices.empty() && request_.servers.empty();
    std::optional<double>& bytes = cluster[is_on_gpu ? 1 : 0].resources.runtime_bytes;
    bytes = bytes.value_or(0) + static_cast<double>(file.projector->bytes);
    return is_on_gpu ? "" : " --no-mmproj-offload";
  }

  void search(TunedFile& tuned, const PlanRequest& asked) {
    tuned.pipeline = open_pipeline(asked, console_);
    try {
      tuned.pipeline->search();
    } catch (const Error&) {
      tuned.longest_context = longest_llama_context(*tuned.pipeline);
      throw;
    }
    tuned.plan = Json::parse(plan_json(*tuned.pipeline));
  }

  void plan(TunedFile& tuned) {
    const HeaderCopy& header = tuned.header.value();
    Cluster cluster = profiles_.cluster_for(header, fs::path(tuned.file.name()).filename());
    const std::string projector_flags = place_projector(tuned.file, cluster);
    PlanRequest asked = plan_request_for(std::move(cluster), request_, llama_cpp_name);
    // An earlier profile, with other lengths, may have served.
    const Generation generation =
        settle(request_.generation,
               {.prompt = default_prompt, .gen = default_gen, .positions = header.positions});
    asked.generation = {generation.prompt, generation.gen, request_.generation.context,
                        generation.users};
    // What the user has not asked for takes no memory that other programs are using.
    if (!request_.memory_bytes) asked.most_main_bytes = spare_main_bytes_;
    const std::string& attention = request_.host.setup.llama_cpp.value().flash_attention;
    if (attention != "both") asked.flash_attention = attention == "on";
    search(tuned, asked);
    // The profile is too short to show that a long context would make up for a slower answer.
    if (!asked.flash_attention && !tuned.plan.at("flash_attention") &&
        tuned.gain().value_or(0) < 0) {
      asked.flash_attention = true;
      search(tuned, asked);
    }
    tuned.flags = tuned.plan.at("flags").get<std::string>() + projector_flags;
    tuned.longest_context =
        std::max(longest_llama_context(*tuned.pipeline), tuned.plan.at("context").get<int>());
    if (tuned.plan.at("flash_attention")) profiles_.settle_on_flash_attention(header);
  }

  const TuneRequest& request_;
  Console& console_;
  double spare_main_bytes_ = static_cast<double>(available_memory_bytes()) -
                             request_.reserve_bytes.value_or(llama_reserve_bytes);
  KeptProfiles profiles_;
};

void recommend(Tuning& tuning, const TuneRequest& request) {
  const auto reaches = [&](const TunedFile& tuned) {
    return tuned.tokens_per_s() >= request.least_tokens_per_s;
  };
  const auto has_context = [&](const TunedFile& tuned) {
    return request.generation.context ||
           tuned.plan.at("context") >= tokens_kept(llama_useful_context, tuned.header->positions);
  };
  const auto merit = [&](const TunedFile& tuned) {
    if (!tuned.pipeline) return std::tuple(0, false, 0.0);
    return std::tuple(has_context(tuned) ? 2 : 1, reaches(tuned),
                      reaches(tuned) ? tuned.header->bits_per_weight() : tuned.tokens_per_s());
  };
  const auto best = std::ranges::max_element(tuning.files, {}, merit);
  if (!best->pipeline) {
    const auto too_large = std::ranges::find(tuning.files, false, &TunedFile::has_failed);
    if (too_large == tuning.files.end()) throw Error(best->obstacle);
    throw Error(fmt::format(
        "{} does not fit{}: {}", too_large->file.name(),
        tuning.files.size() > 1 ? ", and no smaller file can be run" : "",
        too_large->obstacle.substr(too_large->obstacle.starts_with("no plan fits: ") ? 14 : 0)));
  }
  tuning.recommended = best - tuning.files.begin();
  const std::string speed = fmt::format("{:g} tokens/s (--min-speed)", request.least_tokens_per_s);
  if (tuning.files.size() == 1) {
    tuning.rule = (reaches(*best) ? "it reaches " : "it fits, but does not reach ") + speed;
  } else {
    tuning.rule = reaches(*best) ? "of the files that reach " + speed + ", it has the most bits"
                                 : "no file reaches " + speed + ", and it is the fastest";
  }
  const auto is_passed_over = [&](const TunedFile& tuned) {
    return tuned.pipeline && !has_context(tuned);
  };
  if (has_context(*best) && std::ranges::any_of(tuning.files, is_passed_over))
    tuning.rule += ", leaving aside those with little room for a context (-c)";
}

Tuning tune_ggufs(std::vector<NamedGguf> files, const TuneRequest& request, Console& console) {
  if (request.consumer == "device-map")
    throw UsageError("GGUF files have no device map; use --format llama.cpp");
  std::ranges::stable_sort(files, {}, &NamedGguf::bytes);
  GgufTuner tuner(request, console);
  Tuning tuning;
  for (NamedGguf& file : files) {
    TunedFile& tuned = tuning.files.emplace_back(std::move(file));
    tuner.answer(tuned);
    if (tuned.pipeline && files.size() > 1)
      console.note(tuned.file.name() + ": " + token_rate_text(tuned.tokens_per_s()));
  }
  const bool fail_alike = std::ranges::count(tuning.files, tuning.files[0].obstacle,
                                             &TunedFile::obstacle) == std::ssize(files);
  for (const TunedFile& tuned : tuning.files) {
    if (tuned.has_failed && !fail_alike)
      console.warning(tuned.file.name() + " is left out: " + tuned.obstacle);
  }
  recommend(tuning, request);
  const TunedFile& best = tuning.files[tuning.recommended];
  std::ranges::for_each(best.pipeline->warnings(), warnings_to(console));
  tuning.limit = describe_limit(*best.pipeline, best.plan, console);
  if (request.output) write_cluster_folder(best.pipeline->request.saved_hosts, *request.output);
  if (request.verifies && best.file.held()) {
    verify_into(tuning, *best.pipeline, best.file.held(), request, console);
  } else if (request.verifies) {
    console.warning("nothing was verified, as " + best.file.name() +
                    " is not on this machine; run the command, which downloads it, and then "
                    "--verify again");
  }
  return tuning;
}

/// A model on the hub gets seeded weights, so that only its configuration is fetched.
Cluster profile_transformers(const std::string& name, const GenerationRequest& generation,
                             const std::vector<FoundDevice>& devices, const fs::path& folder,
                             const TuneRequest& request, Console& console) {
  Cluster cluster;
  for (const FoundDevice& device : devices) {
    const std::string key = hash_of(fmt::format(
        "{} {} {} {} {}", device.key, export_state(name).value_or(""),
        generation.prompt.value_or(0), generation.gen.value_or(0), generation.users.value_or(0)));
    ProfileRequest profile{.results = folder / (key + ".yml"),
                           .model = {.name = name, .generation = generation},
                           .host = device.host,
                           .rule = brief_rule(request),
                           .force = request.force,
                           .distinct = true,
                           .trial = false,
                           .brief = Brief()};
    profile.model.generation.context.reset();
    const bool generates = generation.any();
    profile.model.source.exported = {.source = name,
                                     .random_weights = !source_path(name),
                                     .generation = generates,
                                     .context = generates ? generation.least_context() : 0,
                                     .runtime = auto_runtime_name};
    profile.model.source.exported.set_device(device_kind(device.host.device));
    profile.model.source.device = device.host.device;
    console.note(fmt::format("measuring {} on {}", name, device.name));
    run_brief_profile(profile, console);
    cluster.push_back(device.type_with(profile.results));
  }
  return cluster;
}

Tuning tune_transformers(const std::string& name, const TuneRequest& request, Console& console) {
  const LlamaSettings& settings = request.host.setup.llama_cpp.value();
  if (!request.servers.empty() || llama_flags_for(settings) != llama_flags_for(LlamaSettings()) ||
      settings.flash_attention != "both")
    throw UsageError(name + " has no GGUF files, so leave out the flags for llama.cpp");
  if (request.consumer == llama_cpp_name)
    throw UsageError(name + " has no GGUF files; use --format device-map");
  const std::vector<FoundDevice> devices = find_torch_devices(request, console);
  const CachedFolder kept = cached_folder(canonical_source(name), "(profiles)");
  GenerationRequest generation = request.generation;
  // That asks for generation, and leaves the lengths to the model.
  generation.users = generation.users.value_or(1);
  Cluster cluster;
  try {
    cluster = profile_transformers(name, generation, devices, kept.path, request, console);
  } catch (const UsageError& error) {
    const std::string_view cause = error.what();
    if (request.generation.any() || cause.find("does not generate text") == std::string::npos)
      throw;
    console.note(name + " does not generate text, so its forward pass is planned");
    cluster = profile_transformers(name, {}, devices, kept.path, request, console);
  }
  Tuning tuning{.device_map =
                    choose_plan(plan_request_for(cluster, request, "device-map"), console)};
  if (request.output) write_cluster_folder(cluster, *request.output);
  if (request.verifies) verify_into(tuning, *tuning.device_map, {}, request, console);
  return tuning;
}

}  // namespace

std::string TunedFile::quantisation() const {
  return header && file.tag.empty() ? header->quantisation : file.tag;
}

std::optional<double> TunedFile::gain() const {
  const auto answer_s = [&](const Json& times) {
    return TokenCost{times.at("ttft_s"), times.at("tpot_s")}.answer_s({.gen = plan.at("gen")});
  };
  if (!pipeline || plan.at("baseline").at("tpot_s").is_null()) return std::nullopt;
  return answer_s(plan.at("baseline")) / answer_s(plan) - 1;
}

std::string TunedFile::command() const {
  // It must be the llama.cpp that was measured.
  const fs::path server = llama_cpp_folder() / "llama-server";
  std::error_code absent;
  const bool is_on_path = fs::equivalent(find_program("llama-server"), server, absent);
  return fmt::format(
      "{} {} {}", is_on_path ? "llama-server" : shell_word(server.lexically_normal()),
      join(file.server_flags(), " ", shell_word), join(split(flags, ' '), " ", shell_word));
}

Tuning tune(const TuneRequest& request, Console& console) {
  catch_signals();
  if (request.host.cpus) pin_to(*request.host.cpus);
  std::vector<NamedGguf> files;
  for (const std::string& name : request.models) {
    std::vector<NamedGguf> own = find_ggufs(name, request.force, console);
    if (own.empty() && request.models.size() > 1)
      throw UsageError(name + " has no GGUF files, and only those can be compared; give it alone");
    if (own.empty()) return tune_transformers(name, request, console);
    for (NamedGguf& file : own) {
      const auto is_same = [&](const NamedGguf& other) {
        return other.server_flags() == file.server_flags() && other.name() == file.name();
      };
      if (std::ranges::none_of(files, is_same)) files.push_back(std::move(file));
    }
  }
  return tune_ggufs(std::move(files), request, console);
}

}  // namespace shardprof

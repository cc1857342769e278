#include "orchestrator/profile/llama_trial.hpp"

#include <numeric>

#include "orchestrator/profile/joint_executor.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

// These number the trial's workloads.
constexpr std::size_t one_token = 0;
constexpr std::size_t short_prompt = 1;
constexpr std::size_t long_prompt = 2;

/// More threads than cores can speed up a prompt, and fewer a token that waits for memory.
std::set<int> other_thread_counts(int profiled) {
  std::set<int> counts{std::max(profiled / 2, 1), std::max(3 * profiled / 4, 1)};
  if (!cpu_quota()) counts.insert(static_cast<int>(allowed_cpus().size()));
  counts.erase(profiled);
  return counts;
}

class SettingsTrial {
 public:
  SettingsTrial(const ProfileSetup& setup, ProfileHost& host, std::function<void()> between_passes)
      : host_(host),
        between_passes_(std::move(between_passes)),
        prompt_(std::min(setup.description.generation.value().prompt, llama_batch_tokens)),
        is_cpu_(!setup.description.is_accelerated()),
        load_(load_of_a_few_blocks(
            setup.model, bytes_to_evict(setup.model, {}, !is_cpu_, host.platform().budget),
            host.platform().budget, host.platform().runtime.device,
            {Workload::decode(1, std::min(prompt_ + 1, 16)),
             Workload::prefill(std::min(prompt_, llama_least_micro_batch)),
             Workload::prefill(prompt_)})) {
    load_.largest_micro_batch = prompt_;
  }

  LlamaTrial run(Compared compared) {
    profiled_ = host_.spawner().start();
    const msg::LoadedTogether loaded = profiled_->ask(load_);
    LlamaTrial found{loaded.device};
    if (compared == Compared::nothing) return found;
    if (compared == Compared::all && is_cpu_ && loaded.is_repacked) {
      profiled_->pause();
      load_.repacks = false;
      unpacked_ = host_.spawner().start();
      unpacked_->ask(load_);
      unpacked_->pause();
    }
    for (const std::size_t workload : {one_token, short_prompt, long_prompt}) {
      if (workload != long_prompt || compared == Compared::all)
        std::ranges::copy(compare(workload), std::back_inserter(found.alternatives));
    }
    return found;
  }

 private:
  int profiled_micro_batch() const { return host_.request().setup.llama_cpp.value().micro_batch; }

  std::vector<Alternative> alternatives_for(std::size_t workload) const {
    const std::string phase = phase_of(load_.workloads[workload]);
    std::vector<Alternative> all;
    if (workload == long_prompt) {
      if (profiled_micro_batch() != LlamaSettings().micro_batch) return all;
      if (prompt_ > llama_least_micro_batch)
        all.push_back({.phase = phase, .micro_batch = llama_least_micro_batch});
      if (prompt_ > profiled_micro_batch()) all.push_back({.phase = phase, .micro_batch = prompt_});
      return all;
    }
    if (is_cpu_ && host_.request().setup.threads == 0) {
      for (const int threads : other_thread_counts(host_.platform().runtime.threads))
        all.push_back({phase, threads});
    }
    if (unpacked_) all.push_back({.phase = phase, .is_unpacked = true});
    return all;
  }

  /// Returns the time of the blocks alone, since the head's share is too large among so few.
  double time(std::size_t workload, const Alternative& setting, bool is_timed) {
    if (between_passes_) between_passes_();
    Worker& worker = setting.is_unpacked ? *unpacked_ : *profiled_;
    const int tokens = setting.micro_batch > 0 ? setting.micro_batch : profiled_micro_batch();
    const std::vector<double> seconds =
        worker.ask(msg::PassTogether{workload, is_timed, setting.threads, tokens}).seconds;
    worker.pause();
    return std::reduce(seconds.begin() + 1, seconds.end() - 1);
  }

  /// The settings take turns with the profile's, so that the machine's drift cancels.
  std::vector<Alternative> compare(std::size_t workload) {
    constexpr std::size_t least_rounds = 3;
    constexpr std::size_t most_rounds = 15;
    constexpr double enough_s = 1;  // This is for the passes with the profile's settings.
    std::vector<Alternative> all = alternatives_for(workload);
    if (all.empty()) return all;
    time(workload, {}, false);
    for (const Alternative& setting : all) time(workload, setting, false);
    std::vector<std::vector<double>> ratios(all.size());
    for (double spent_s = 0;
         ratios[0].size() < (spent_s < enough_s ? most_rounds : least_rounds);) {
      const double profiled_s = time(workload, {}, true);
      spent_s += profiled_s;
      for (std::size_t i = 0; i < all.size(); ++i)
        ratios[i].push_back(time(workload, all[i], true) / profiled_s);
    }
    for (std::size_t i = 0; i < all.size(); ++i) all[i].factor = summarise(ratios[i]).p50;
    return all;
  }

  ProfileHost& host_;
  std::function<void()> between_passes_;
  int prompt_;
  bool is_cpu_;
  msg::LoadTogether load_;
  std::unique_ptr<Worker> profiled_;
  std::unique_ptr<Worker> unpacked_;
};

}  // namespace

RowUpdates try_llama_cpp(const std::vector<Job>& jobs, const ProfileSetup& setup, ProfileHost& host,
                         Compared compared, const std::function<void()>& between_passes) {
  const auto is_first = [](const Job& job) { return job.as_layer && job.range.first == 1; };
  if (!setup.model.manifest.gguf || std::ranges::none_of(jobs, is_first) ||
      (compared == Compared::nothing && !setup.description.is_accelerated()))
    return {};
  try {
    return {.llama_trial = SettingsTrial(setup, host, between_passes).run(compared)};
  } catch (const Error& error) {
    return {
        .warnings = {std::string("the trial failed, so plans will keep the profile's settings: ") +
                     error.what()}};
  }
}

}  // namespace shardprof

#include <fmt/format.h>

#include "orchestrator/pipeline/llama_server.hpp"
#include "orchestrator/pipeline/transport.hpp"
#include "orchestrator/plan/workloads/llama_cpp.hpp"

namespace shardprof {
namespace {

class LlamaTransport final : public Transport {
 public:
  LlamaTransport(const Results& profile, double timeout_s, Console& console)
      : console_(console),
        timeout_s_(timeout_s),
        spawner_({.setup = setup_for(profile),
                  .wait_policy = {std::chrono::duration<double>(timeout_s)}}) {}

  Transfers transfers() const override { return Transfers::as_planned; }
  int queues_per_link() const override { return 0; }
  bool is_one_machine() const override { return false; }
  bool keeps_stages() const override { return false; }
  std::vector<double> time_reference() override { return {}; }
  Spawner& spawner() override { return spawner_; }

  std::vector<std::string> place(const Pipeline& pipeline,
                                 std::vector<PlacedStage>& stages) override {
    run_ = llama_run_of(pipeline);
    const Results& main = pipeline.scenario.profiles[0];
    setup_ = setup_for(main);
    spawner_.set_up_with(setup_);
    warn_of_other_cpu(main, describe_machine().cpu, "here", console_);
    const msg::RuntimeInfo here = spawner_.start()->ask(msg::DescribeRuntime{"cpu"});
    for (const auto& [then, now] : {std::pair{main.system.llama_cpp.text(), here.llama_cpp},
                                    {main.system.cpu_capability.text(), here.cpu_capability}}) {
      if (then == now) continue;
      console_.warning(
          fmt::format("the profile is of another build of llama.cpp ({}) than this ({}), so its "
                      "times will differ",
                      then, now));
    }
    stages[0].place = {"cpu", run_.threads, allowed_cpus()};
    for (std::size_t i = 1; i < stages.size(); ++i)
      stages[i].place = {run_.devices[i].name, 1, {}, run_.devices[i].address};
    return {memory_shortage(stages[0].resident_bytes, available_memory_bytes(), "this machine")};
  }

  std::vector<std::string> load(const ProfileSetup& setup,
                                std::vector<PlacedStage>& stages) override {
    path_ = setup.model.file(1);
    stages_ = stages;
    return {};
  }

  // A device may not hold the plan and a baseline at once, and a server takes one client at a time.
  // So each stream has a llama-server of its own.
  std::vector<msg::Streamed> stream(const msg::Stream& request) override {
    const msg::Generate& generate = request.generate.value();
    std::vector<msg::Streamed> stages(stages_.size());
    if (prompts_.empty()) watch(generate, stages);
    prompts_ = generate.prompts;
    LlamaServer server(path_, run_.server_flags, timeout_s_);
    for (int run = 0; run < request.warmups + request.timed; ++run) {
      msg::Generated untimed;
      stages.back().generated.tokens = server.converse(
          prompts_, request.tokens_in(run), run < request.warmups ? untimed : stages[0].generated);
    }
    return stages;
  }

  std::string check_outputs(const msg::Tokens& tokens) override {
    spawner_.set_up_with(setup_);
    const std::unique_ptr<Worker> worker = spawner_.start();
    worker->multiply_timeout(1 + static_cast<int>(tokens.size()));
    return worker->ask(msg::CheckTokens{path_, prompts_, tokens}).text;
  }

 private:
  static msg::Setup setup_for(const Results& profile) {
    return {profile.settings.threads.value_or(1), {}, profile.llama_settings()};
  }

  std::size_t stage_of(int layer) const {
    return std::ranges::count_if(stages_,
                                 [&](const PlacedStage& one) { return one.layers.last < layer; });
  }

  /// Has llama-completion load the same flags, to see where the tensors are and what each stage
  /// takes.
  void watch(const msg::Generate& generate, std::vector<msg::Streamed>& stages) {
    msg::Setup setup = setup_;
    for (const LlamaRun::Device& device : run_.devices) {
      if (!device.address.empty()) setup.llama_cpp->rpc_servers.push_back(device.address);
    }
    msg::WatchPlan request{path_, run_.flags, generate};
    // The worker has reached the servers by then. A build with no GPU would warn of -ngl 0.
    const char* needless = stages.size() > 1 ? "--rpc" : "-ngl";
    if (const auto flag = std::ranges::find(request.flags, needless); flag != request.flags.end())
      request.flags.erase(flag, flag + 2);
    for (const PlacedStage& stage : stages_) request.stops.push_back(stage.layers.last);
    for (const LlamaRun::ExpertTensor& tensor : run_.experts) {
      if (tensor.stage != stage_of(tensor.layer)) request.expert_stops.push_back(tensor.layer);
    }
    spawner_.set_up_with(setup);
    const std::unique_ptr<Worker> worker = spawner_.start();
    worker->multiply_timeout(2 + static_cast<int>(generate.prompts.size()));
    const msg::WatchedPlan watched = worker->ask(request);
    check_places(watched);
    for (std::size_t i = 0; i < stages.size(); ++i) {
      const std::string& device = run_.devices[i].name;
      msg::Streamed& own = stages[i];
      const auto buffer = watched.compute_bytes.find(device);
      own.sizes = {
          {"weights_bytes", 0},
          {"compute_buffer_bytes", buffer != watched.compute_bytes.end() ? buffer->second : 0}};
      for (const msg::PlacedTensor& tensor : watched.tensors) {
        if (tensor.device == device)
          (tensor.is_cache ? own.cache_bytes : own.sizes["weights_bytes"]) += tensor.bytes;
      }
      for (const auto& pass : watched.prompts) own.generated.prefill_s.push_back(share_of(i, pass));
      for (const auto& pass : watched.tokens) own.pass_s.push_back(share_of(i, pass));
    }
  }

  /// Returns the time of the weights that the stage holds.
  double share_of(std::size_t stage, const msg::PassedTogether& pass) const {
    double seconds = 0;
    for (int layer = stages_[stage].layers.first; layer <= stages_[stage].layers.last; ++layer)
      seconds += pass.seconds.at(layer - 1) - pass.experts_s.at(layer - 1);
    for (const LlamaRun::ExpertTensor& tensor : run_.experts)
      seconds += tensor.stage == stage ? tensor.share * pass.experts_s.at(tensor.layer - 1) : 0;
    return seconds;
  }

  void check_places(const msg::WatchedPlan& watched) const {
    const auto require = [&](const std::string& what, const std::string& found, std::size_t stage) {
      if (found == run_.devices[stage].name) return;
      throw Error(fmt::format("llama.cpp has put {} on {}, not on {}", what, found,
                              run_.devices[stage].name));
    };
    int layer = 1;
    for (const std::string& found : watched.layer_devices) {
      ++layer;
      require(fmt::format("layer {}", layer), found, stage_of(layer));
    }
    for (const LlamaRun::ExpertTensor& planned : run_.experts) {
      const auto found =
          std::ranges::find(watched.tensors, planned.name + ".weight", &msg::PlacedTensor::name);
      if (found != watched.tensors.end()) require(found->name, found->device, planned.stage);
    }
  }

  Console& console_;
  double timeout_s_;
  Spawner spawner_;
  msg::Setup setup_;
  LlamaRun run_;
  std::string path_;
  std::vector<PlacedStage> stages_;
  msg::Tokens prompts_;
};

}  // namespace

std::unique_ptr<Transport> llama_cpp_transport(const Results& profile,
                                               const std::optional<Cpus>& cpus, double timeout_s,
                                               Console& console) {
  if (cpus) pin_to(*cpus);
  return std::make_unique<LlamaTransport>(profile, timeout_s, console);
}

}  // namespace shardprof

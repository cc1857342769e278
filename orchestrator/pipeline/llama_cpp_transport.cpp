#include <fmt/format.h>

#include "orchestrator/pipeline/transport.hpp"
#include "orchestrator/plan/workloads/llama_cpp.hpp"

namespace shardprof {
namespace {

class LlamaTransport final : public Transport {
 public:
  LlamaTransport(const Results& profile, double timeout_s, Console& console)
      : console_(console),
        spawner_({.setup = setup_for(profile, {}),
                  .wait_policy = {std::chrono::duration<double>(timeout_s)}}) {}

  Transfers transfers() const override { return Transfers::as_planned; }
  int queues_per_link() const override { return 0; }
  bool is_one_machine() const override { return false; }
  bool keeps_stages() const override { return false; }
  std::vector<double> time_reference() override { return {}; }
  Spawner& spawner() override { return spawner_; }

  std::vector<std::string> place(const Pipeline& pipeline,
                                 std::vector<PlacedStage>& stages) override {
    offloaded_ = offloaded_stages(pipeline);
    const Results& main = pipeline.scenario.profiles[0];
    setup_ = setup_for(main, offloaded_.servers);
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
    stages[0].place = {"cpu", setup_.threads, allowed_cpus()};
    for (std::size_t i = 1; i < stages.size(); ++i)
      stages[i].place = {offloaded_.devices[i - 1], 1, {}, offloaded_.addresses[i - 1]};
    return {memory_shortage(stages[0].resident_bytes, available_memory_bytes(), "this machine")};
  }

  std::vector<std::string> load(const ProfileSetup& setup,
                                std::vector<PlacedStage>& stages) override {
    path_ = setup.model.file(1);
    stages_ = stages;
    return {};
  }

  std::vector<msg::Streamed> stream(const msg::Stream& request) override {
    spawner_.set_up_with(setup_);
    const std::unique_ptr<Worker> worker = spawner_.start();
    constexpr int other_steps = 4;  // two loads, the watched run and the check
    worker->multiply_timeout(request.warmups + request.timed + other_steps);
    msg::RanPlan ran =
        worker->ask(msg::RunPlan{path_, offloaded_.devices, offloaded_.layers, request});
    for (const PlacedStage& stage : stages_) {
      for (int layer = stage.layers.first; layer <= stage.layers.last; ++layer) {
        const std::string& found = ran.layer_devices.at(layer - 1);
        if (found.empty() || found == stage.place.device) continue;
        throw Error(fmt::format("llama.cpp has put the weights of layer {} on {}, not on {}", layer,
                                found, stage.place.device));
      }
    }
    if (difference_.empty()) difference_ = ran.difference;
    return ran.stages;
  }

  std::string check_outputs(const msg::Tokens& /*tokens*/) override { return difference_; }

 private:
  static msg::Setup setup_for(const Results& profile, std::vector<std::string> servers) {
    msg::Setup setup{profile.settings.threads.value_or(1), {}, profile.llama_settings()};
    setup.llama_cpp->rpc_servers = std::move(servers);
    return setup;
  }

  Console& console_;
  Spawner spawner_;
  msg::Setup setup_;
  Offloaded offloaded_;
  std::string path_;
  std::vector<PlacedStage> stages_;
  std::string difference_;
};

}  // namespace

std::unique_ptr<Transport> llama_cpp_transport(const Results& profile,
                                               const std::optional<Cpus>& cpus, double timeout_s,
                                               Console& console) {
  if (cpus) pin_to(*cpus);
  return std::make_unique<LlamaTransport>(profile, timeout_s, console);
}

}  // namespace shardprof

#include "orchestrator/pipeline/transport.hpp"

#include <fmt/format.h>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/plan/workloads/forward.hpp"

namespace shardprof {

std::string stage_name(std::size_t stage, const LayerRange& layers) {
  return fmt::format("stage {} ({})", stage + 1, to_string(layers));
}

msg::LoadStage PlacedStage::load_request(const ProfileSetup& setup) const {
  msg::LoadStage request{emitted ? std::vector{*emitted} : setup.model.files(layers), place.device,
                         setup.inputs.at(1)->layout};
  for (const LayerRange& later : later_stages)
    request.later_stages.push_back(setup.model.files(later));
  return request;
}

std::uint64_t passes_in(const msg::Stream& stream) {
  if (stream.train)
    return passes_of(stream.train->shape, 0).size() * (stream.warmups + stream.timed);
  if (!stream.generate) return stream.warmups + stream.timed + stream.checked;
  std::uint64_t passes = 0;
  for (int run = 0; run < stream.warmups + stream.timed; ++run) {
    passes += stream.generate->prompts.size() +
              stream.generate->groups.size() * (stream.tokens_in(run) - 1);
  }
  return passes;
}

msg::Stream stream_for(msg::Stream stream, std::size_t stage, std::size_t stages) {
  stream.stage = stage;
  if (!stream.generate) return stream;
  stream.generate->stages = stages;
  stream.generate->is_last = stage + 1 == stages;
  return stream;
}

std::set<msg::Queue> queues_of(const msg::Stream& stream, std::size_t hosts) {
  const std::size_t stages = stream.train ? stream.train->shape.stages() : hosts;
  std::set<msg::Queue> queues;
  for (std::size_t stage = 1; stage < stages; ++stage) {
    queues.insert({stage - 1, stage});
    if (stream.train) queues.insert({stage, stage - 1});
  }
  if (stream.generate && stages > 1) queues.insert({stages - 1, 0});
  if (!stream.train) return queues;
  for (const msg::TiedWeight& tied : stream.train->tied) {
    for (const std::size_t from : tied.hosts) {
      for (const std::size_t to : tied.hosts) {
        if (from != to) queues.insert({from, to});
      }
    }
  }
  return queues;
}

std::vector<msg::Streamed> by_stage(const std::vector<msg::StreamedStages>& hosts) {
  if (std::ranges::any_of(hosts, [](const auto& host) { return host.stages.empty(); }))
    throw Error("a stage ended before the others had finished with it");
  std::vector<msg::Streamed> stages;
  for (std::size_t turn = 0; turn < hosts.front().stages.size(); ++turn) {
    for (const msg::StreamedStages& host : hosts) stages.push_back(host.stages.at(turn));
  }
  return stages;
}

msg::Chained run_unsplit_chain(const std::vector<Worker*>& ranks, const LayerFolder& model,
                               const std::vector<PlacedStage>& stages, const msg::Stream& stream,
                               msg::CheckOutputs request, UniqueFd& segment) {
  for (const PlacedStage& stage : stages) {
    for (msg::LayerFile& file : model.files(stage.layers)) {
      request.chain.push_back({std::move(file), stage.place.device, stage.place.threads});
    }
  }
  request.is_end = stages.back().layers.last == model.size();
  // A whole answer is allowed as long as a prompt.
  const auto passes = stream.generate ? 2 * stream.generate->prompts.size() : checked_microbatches;
  try {
    const UniqueFd given = std::move(segment);
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      if (ranks.size() > 1) {
        // Ranks can add up their parts only on the devices that they have met on.
        const Place& place = rank == 0 ? stages.back().place : stages.back().other_ranks[rank - 1];
        for (auto& layer : request.chain) layer.device = place.device;
      }
      ranks[rank]->multiply_timeout(static_cast<int>(stages.size() * (1 + passes)));
      ranks[rank]->post(request, given.get());
    }
    return ranks.front()->collect<msg::CheckOutputs>(&segment);
  } catch (const WorkerFailure& failure) {
    throw Error(std::string("cannot run the unsplit chain: ") + failure.what());
  }
}

double StallTimer::seconds_at(std::uint64_t count) {
  const auto now = std::chrono::steady_clock::now();
  count += times_resumed();
  if (std::exchange(count_, count) != count) since_ = now;
  return std::chrono::duration<double>(now - since_).count();
}

Error timed_out(const std::string& what, double timeout_s) {
  return Error{fmt::format("{} timed out after {:g} s; if it is only slow, raise --timeout", what,
                           timeout_s)};
}

void warn_of_other_cpu(const Results& profile, const std::string& cpu, const std::string& where,
                       Console& console) {
  const std::string profiled = profile.system.cpu.text();
  if (!profile.system.cpu || profiled == cpu) return;
  console.warning(fmt::format(
      "a stage was profiled on another CPU ({}), so its time will differ {}", profiled, where));
}

std::string memory_shortage(double needed_bytes, std::uint64_t available_bytes,
                            const std::string& machine) {
  const auto available = static_cast<double>(available_bytes);
  if (needed_bytes <= available) return "";
  return fmt::format("the stages would take {} together, but {} has {} available",
                     format_bytes(needed_bytes), machine, format_bytes(available));
}

}  // namespace shardprof

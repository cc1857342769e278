#include "orchestrator/fleet/supplier.hpp"

#include <fmt/format.h>
#include <ranges>

#include "orchestrator/model/checkpoint.hpp"

namespace shardprof::fleet {

Supplier::Supplier(const ProfileSetup& setup, LayerClasses classes,
                   const Descriptions& descriptions, ProfileHost& host, Leader& leader,
                   Console& console)
    : setup_(setup),
      classes_(std::move(classes)),
      descriptions_(descriptions),
      host_(host),
      console_(console),
      sender_(setup, leader, host.spawner(), console) {}

bool Supplier::holds(int rank, int layer) const {
  return descriptions_.at(rank).budget.holds(setup_.model.layer(layer).weights_bytes);
}

void Supplier::supply(std::map<int, rpc::Measure>& requests) {
  std::map<int, std::set<int>> layers;     // by rank
  std::map<int, std::vector<int>> takers;  // by the layer whose input they cannot make themselves
  std::set<int> measured;
  for (auto& [rank, request] : requests) {
    request.is_distinct = !classes_.empty();
    std::set<int>& own = layers[rank];
    for (const rpc::Task& task : request.tasks) {
      if (!own.contains(task.layer - 1)) takers[task.layer].push_back(rank);
      if (holds(rank, task.layer)) own.insert(task.layer);
      measured.insert(task.layer);
    }
  }
  sender_.send_layers(layers);

  SweepLog log(false);
  ProcessExecutor executor = host_.executor_for(setup_.model, log);
  InputChain chain(setup_.inputs, find_stand_ins(classes_, measured));
  const Workload workload = setup_.description.workload();
  const auto run = [&](int layer, const Bundle& given) -> SharedBundle {
    if (!holds(0, layer)) return executor.make_up_outputs(layer, workload, given);
    fetch_weights(setup_.model, {layer}, console_);
    try {
      return outputs_of(layer, workload, given, executor);
    } catch (const OutOfMemory&) {
      return executor.make_up_outputs(layer, workload, given);
    } catch (const WorkerFailure& failure) {
      console_.error(fmt::format("layer {} failed as it made the next one's input: {}", layer,
                                 failure.what()));
      chain.note_failure(layer);
      return nullptr;
    }
  };
  std::vector<int> left;
  for (const auto& [layer, ranks] : std::views::reverse(takers)) left.push_back(layer);
  for (const auto& [layer, ranks] : takers) {
    chain.keep_for(left);
    left.pop_back();
    const SharedBundle inputs = chain.make(layer, run);
    for (const int rank : ranks) {
      if (inputs) {
        sender_.send_inputs(rank, layer, *inputs);
      } else {
        std::erase_if(requests[rank].tasks,
                      [&](const rpc::Task& task) { return task.layer >= layer; });
      }
    }
  }
}

}  // namespace shardprof::fleet

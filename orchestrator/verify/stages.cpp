#include "orchestrator/verify/stages.hpp"

#include <fmt/format.h>

#include "orchestrator/io/signals.hpp"

namespace shardprof {

std::string stage_name(std::size_t stage, const LayerRange& layers) {
  return fmt::format("stage {} ({})", stage + 1, to_string(layers));
}

msg::Stream stream_through(std::size_t queues, int timed_microbatches) {
  // Until the compiler has optimised a stage and its memory is paged in.
  constexpr int slow_passes = 3;
  // A stage can be a full queue ahead of the next, and none may be timed while another is slow.
  return {.warmups = slow_passes + queue_slots * static_cast<int>(queues),
          .timed = timed_microbatches,
          .checked = checked_microbatches};
}

std::string check_outputs(Worker& last, const LayerFolder& model,
                          const std::vector<PlacedStage>& stages, msg::Rounding rounding) {
  msg::CheckOutputs request{.rounding = rounding};
  for (const auto& [layers, place] : stages) {
    for (msg::LayerFile& file : model.files(layers)) {
      request.chain.push_back({std::move(file), place.device, place.threads});
    }
  }
  last.multiply_timeout(static_cast<int>(stages.size()) * (1 + checked_microbatches));
  try {
    return last.ask(request).text;
  } catch (const WorkerFailure& failure) {
    throw Error(std::string("cannot run the unsplit chain: ") + failure.what());
  }
}

double Standstill::seconds_at(std::uint64_t count) {
  const auto now = std::chrono::steady_clock::now();
  count += times_resumed();
  if (std::exchange(count_, count) != count) since_ = now;
  return std::chrono::duration<double>(now - since_).count();
}

Error timed_out(const std::string& what, double timeout_s) {
  return Error{fmt::format("{} timed out after {:g} s; if it is only slow, raise --timeout", what,
                           timeout_s)};
}

}  // namespace shardprof

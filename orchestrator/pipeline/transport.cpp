#include "orchestrator/pipeline/transport.hpp"

#include <fmt/format.h>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {

std::string stage_name(std::size_t stage, const LayerRange& layers) {
  return fmt::format("stage {} ({})", stage + 1, to_string(layers));
}

std::string run_unsplit_chain(Worker& last, const LayerFolder& model,
                              const std::vector<PlacedStage>& stages, msg::Rounding rounding) {
  msg::CheckOutputs request{.rounding = rounding};
  for (const PlacedStage& stage : stages) {
    for (msg::LayerFile& file : model.files(stage.layers)) {
      request.chain.push_back({std::move(file), stage.place.device, stage.place.threads});
    }
  }
  last.multiply_timeout(static_cast<int>(stages.size()) * (1 + checked_microbatches));
  try {
    return last.ask(request).text;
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

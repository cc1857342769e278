#include "orchestrator/commands/profile_watch.hpp"

#include "orchestrator/io/numbers.hpp"
#include "orchestrator/watch/chrome_writer.hpp"

namespace shardprof {
namespace {

std::optional<GpuMonitor> monitor_of(const msg::Runtime& runtime, Console& console) {
  if (!runtime.accelerator) return std::nullopt;
  const auto index = parse_integer(runtime.device.substr(runtime.device.find(':') + 1));
  try {
    return GpuMonitor(runtime.accelerator->bus_id, static_cast<unsigned>(index.value_or(0)));
  } catch (const Error& error) {
    console.warning(std::string("the timeline lacks the GPU: ") + error.what() +
                    "; check nvidia-smi");
    return std::nullopt;
  }
}

}  // namespace

Watch::Watch(const ProfileCommand& command, const Platform& platform, Console& console)
    : log_(command.extras.traced) {
  if (command.timeline || command.extras.traced) {
    sampler_.emplace(log_, monitor_of(platform.runtime, console));
  }
}

void Watch::finish(ResultsStore& store, const std::optional<OutputFile>& trace) {
  if (!sampler_) return;
  const Timeline timeline = sampler_->finish();
  sampler_.reset();
  if (!timeline.empty() && store.saved() != nullptr) {
    store.put_timeline(timeline);
    store.save();
  }
  if (trace) trace->replace(chrome_trace(log_, timeline));
}

}  // namespace shardprof

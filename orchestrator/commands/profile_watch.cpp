#include "orchestrator/commands/profile_watch.hpp"

#include "orchestrator/watch/chrome_writer.hpp"

namespace shardprof {
namespace {

std::optional<GpuMonitor> monitor_of(const Platform& platform, Console& console) {
  if (!platform.runtime.accelerator) return std::nullopt;
  try {
    const GpuMonitor gpu = platform.gpu_monitor();
    if (!gpu.busy_percent()) console.warning("the timeline lacks the GPU's load, as NVML has none");
    if (!gpu.used_bytes()) console.warning("the timeline lacks the GPU's memory, as NVML has none");
    return gpu;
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
    sampler_.emplace(log_, monitor_of(platform, console));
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

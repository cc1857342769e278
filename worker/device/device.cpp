#include "worker/device/device.hpp"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <c10/core/Event.h>

#include "common/error.hpp"
#include "worker/device/cuda_driver.hpp"
#include "worker/device/host_memory.hpp"
#include "worker/tensors/error_text.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

class Cpu final : public Device {
 public:
  c10::Device id() const override { return c10::kCPU; }
  c10::IValue copy_in(const c10::IValue& value) override { return value; }
  c10::IValue copy_out(const c10::IValue& value) override { return value; }
  void synchronize() override {}
  AllocatorBytes memory() const override { return {host_allocated_bytes(), host_peak_bytes()}; }
  void reset_peak() override { reset_host_peak(); }
  std::optional<msg::AcceleratorInfo> describe() override { return std::nullopt; }
};

AllocatorBytes counters_of(c10::DeviceIndex index) {
  constexpr auto all_pools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  const auto stats = at::accelerator::getDeviceStats(index);
  return {.allocated = static_cast<std::uint64_t>(stats.allocated_bytes[all_pools].current),
          .peak = static_cast<std::uint64_t>(stats.allocated_bytes[all_pools].peak),
          .reserved = static_cast<std::uint64_t>(stats.reserved_bytes[all_pools].current),
          .segments = static_cast<std::uint64_t>(stats.segment[all_pools].current)};
}

/// Uses only LibTorch's device-generic interface, so it compiles in every build.
class Accelerator : public Device {
 public:
  explicit Accelerator(c10::Device id) : id_(id), count_(at::accelerator::deviceCount()) {
    at::accelerator::setDeviceIndex(id.index());
    at::empty({1}, id);  // starts the allocator, whose counters throw until then
  }

  c10::Device id() const override { return id_; }
  c10::IValue copy_in(const c10::IValue& value) override {
    return map_tensors(value, [&](const at::Tensor& tensor) { return tensor.to(id_); });
  }
  c10::IValue copy_out(const c10::IValue& value) override {
    return map_tensors(value, [](const at::Tensor& tensor) { return tensor.cpu(); });
  }

  /// A layer can compute a device's name, or call an operator that uses another. Devices where
  /// nothing was allocated are left alone, as waiting for one would create a context on it.
  void synchronize() override {
    for (c10::DeviceIndex other = 0; other < count_; ++other) {
      if (other != id_.index() && counters_of(other).peak > 0) {
        at::accelerator::synchronizeDevice(other);
      }
    }
    at::accelerator::synchronizeDevice(id_.index());
  }

  AllocatorBytes memory() const override { return counters_of(id_.index()); }
  void reset_peak() override { at::accelerator::resetPeakStats(id_.index()); }

  void empty_cache() override { at::accelerator::emptyCache(); }
  std::uint64_t free_bytes() const override {
    return at::accelerator::getMemoryInfo(id_.index()).first;
  }

  std::optional<msg::AcceleratorInfo> describe() override {
    empty_cache();
    const auto [free, total] = at::accelerator::getMemoryInfo(id_.index());
    return msg::AcceleratorInfo{.name = c10::DeviceTypeName(id_.type(), /*lower_case=*/true),
                                .total_bytes = total,
                                .free_bytes = free,
                                .count = count_};
  }

 private:
  c10::Device id_;
  c10::DeviceIndex count_;
};

/// Adds what only NVIDIA's driver offers.
class CudaGpu final : public Accelerator {
 public:
  CudaGpu(c10::Device id, CudaProcessMeter meter) : Accelerator(id), meter_(std::move(meter)) {}

  std::optional<msg::AcceleratorInfo> describe() override {
    msg::AcceleratorInfo info = Accelerator::describe().value();
    info.name = cuda_device_name(id().index());
    info.driver = cuda_driver_version();
    info.bus_id = cuda_bus_id(id().index());
    if (const auto count = driver_count()) info.process_bytes = count->bytes;
    return info;
  }

  bool can_time_queued() const override { return true; }
  std::optional<QueuedTime> time_queued(const std::function<void()>& before,
                                        const std::function<void()>& work,
                                        double limit_s) override {
    const c10::Stream stream = at::accelerator::getCurrentStream(id().index());
    const auto mark = [&] {
      c10::Event event(id().type(), c10::EventFlag::BACKEND_DEFAULT);
      event.record(stream);
      return event;
    };
    std::optional<CudaHold> hold(std::chrono::duration<double>{limit_s});
    before();
    // The time between two marks with nothing between them is that of marking.
    const c10::Event blank = mark();
    const c10::Event start = mark();
    const auto launch_start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> launch = std::chrono::steady_clock::now() - launch_start;
    const c10::Event end = mark();
    const bool has_waited = hold->has_given_way();
    hold.reset();
    synchronize();
    if (has_waited) return std::nullopt;
    const double device_ms = start.elapsedTime(end) - blank.elapsedTime(start);
    return QueuedTime{launch.count(), std::max(device_ms, 0.0) / 1e3};
  }

  std::optional<DriverCount> driver_count() override { return meter_.read(); }

  std::string uuid() const override { return cuda_uuid(id().index()); }

 private:
  CudaProcessMeter meter_;
};

c10::Device parse_device(const std::string& name) {
  try {
    return c10::Device{name};
  } catch (const c10::Error&) {
    throw UsageError("'" + name + "' is not a device; use cpu, cuda or cuda:N");
  }
}

std::unique_ptr<Device> open_accelerator(c10::Device id) {
  const std::string type = c10::DeviceTypeName(id.type(), /*lower_case=*/true);
  if (at::accelerator::getAccelerator() != id.type()) {
    throw Error("this build's LibTorch has no " + type +
                " support; install shardprof's wheel beside a PyTorch that has, or use -d cpu");
  }
  if (const std::string obstacle = id.is_cuda() ? cuda_obstacle() : ""; !obstacle.empty()) {
    throw Error(obstacle + ", or use -d cpu");
  }
  if (!id.has_index()) id.set_index(0);
  const int count = at::accelerator::deviceCount();  // NOLINT(bugprone-signed-char-misuse)
  if (id.index() >= count) {
    throw Error(c10::str("LibTorch finds ", count, " ", type, count == 1 ? " device" : " devices",
                         count == 0 ? "; check that the driver is new enough for it, or use -d cpu"
                                    : ", counted from 0"));
  }
  if (id.is_cuda() || backend_has_cuda_driver()) {
    return std::make_unique<CudaGpu>(id, CudaProcessMeter(id.index()));
  }
  return std::make_unique<Accelerator>(id);
}

}  // namespace

void compute_a_little(Device& device) {
  constexpr std::int64_t size = 512;
  const at::Tensor x = device.copy_in(at::ones({size, size})).toTensor();
  device.copy_out(x.mm(x).add(x).relu().softmax(-1));
  device.synchronize();
}

std::unique_ptr<Device> open_device(const std::string& name) {
  const c10::Device id = parse_device(name);
  if (id.is_cpu()) return std::make_unique<Cpu>();
  try {
    return open_accelerator(id);
  } catch (const std::exception& error) {
    throw Error("cannot use " + name + ": " + cause_of(error));
  }
}

}  // namespace shardprof

#include "worker/device.hpp"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/empty.h>

#include "common/error.hpp"
#include "worker/cuda_driver.hpp"
#include "worker/error_text.hpp"
#include "worker/host_allocator.hpp"
#include "worker/values.hpp"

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
  std::optional<msg::AcceleratorInfo> describe() const override { return std::nullopt; }
};

AllocatorBytes counters_of(c10::DeviceIndex index) {
  constexpr auto all_pools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  const auto stats = at::accelerator::getDeviceStats(index);
  return {.allocated = static_cast<std::uint64_t>(stats.allocated_bytes[all_pools].current),
          .peak = static_cast<std::uint64_t>(stats.allocated_bytes[all_pools].peak),
          .reserved = static_cast<std::uint64_t>(stats.reserved_bytes[all_pools].current)};
}

/// Uses only LibTorch's device-generic interface, so it compiles in every build.
class Accelerator final : public Device {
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

  std::optional<msg::AcceleratorInfo> describe() const override {
    at::accelerator::emptyCache();
    const auto [free, total] = at::accelerator::getMemoryInfo(id_.index());
    return msg::AcceleratorInfo{.name = id_.is_cuda() ? cuda_device_name(id_.index())
                                                      : c10::DeviceTypeName(id_.type(), true),
                                .driver = id_.is_cuda() ? cuda_driver_version() : "",
                                .total_bytes = total,
                                .free_bytes = free,
                                .count = count_,
                                .bus_id = id_.is_cuda() ? cuda_bus_id(id_.index()) : ""};
  }

 private:
  c10::Device id_;
  c10::DeviceIndex count_;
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
                " support; build against one that has, or use -d cpu");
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
  return std::make_unique<Accelerator>(id);
}

}  // namespace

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

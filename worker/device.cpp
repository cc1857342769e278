#include "worker/device.hpp"

#include <ATen/DeviceAccelerator.h>

#include "common/error.hpp"
#include "worker/values.hpp"

namespace shardprof {
namespace {

class Cpu final : public Device {
 public:
  c10::Device id() const override { return c10::kCPU; }
  c10::IValue copy_in(const c10::IValue& value) override { return value; }
  c10::IValue copy_out(const c10::IValue& value) override { return value; }
  void synchronize() override {}
};

/// Uses only LibTorch's device-generic interface, so it compiles in every build.
class Accelerator final : public Device {
 public:
  explicit Accelerator(c10::Device id) : id_(id) { at::accelerator::setDeviceIndex(id.index()); }

  c10::Device id() const override { return id_; }
  c10::IValue copy_in(const c10::IValue& value) override {
    return map_tensors(value, [&](const at::Tensor& tensor) { return tensor.to(id_); });
  }
  c10::IValue copy_out(const c10::IValue& value) override {
    return map_tensors(value, [](const at::Tensor& tensor) { return tensor.cpu(); });
  }
  void synchronize() override { at::accelerator::synchronizeDevice(id_.index()); }

 private:
  c10::Device id_;
};

c10::Device parse_device(const std::string& name) {
  try {
    return c10::Device{name};
  } catch (const c10::Error&) {
    throw UsageError("'" + name + "' is not a device; use cpu, cuda or cuda:N");
  }
}

}  // namespace

std::unique_ptr<Device> open_device(const std::string& name) {
  c10::Device id = parse_device(name);
  if (id.is_cpu()) return std::make_unique<Cpu>();
  const std::string type = c10::DeviceTypeName(id.type(), /*lower_case=*/true);
  if (at::accelerator::getAccelerator() != id.type()) {
    throw Error("cannot use " + name + ": this build's LibTorch has no " + type +
                " support; build against one that has, or use -d cpu");
  }
  if (!id.has_index()) id.set_index(0);
  const c10::DeviceIndex count = at::accelerator::deviceCount();
  if (id.index() >= count) {
    throw Error("cannot use " + name + ": this machine shows " + std::to_string(count) + " " +
                type + " devices; check the driver, or use -d cpu");
  }
  return std::make_unique<Accelerator>(id);
}

}  // namespace shardprof

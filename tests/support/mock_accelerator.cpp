// An accelerator called "mock", so that the code for GPUs runs without one. LibTorch treats it as
// any other; its memory is the host's and its operators are the CPU's.
//
// Copies and operators only queue their cost, which is paid when the device is synchronised. Each
// process with a context records its use of the memory in a file under $MOCK_FOLDER. There is
// $MOCK_BYTES of memory in all, and with $MOCK_EXCLUSIVE only one process may have a context.
//
// With $MOCK_DRIVER it also stands in for NVIDIA's driver, whose file name it has, and takes memory
// as CUDA's libraries do. $MOCK_FIRST_UUID numbers its devices as CUDA_VISIBLE_DEVICES would.
//
// It lacks what only CUDA has: kernel times in `--ops`, the fuser, cuDNN's weights, and the
// segments of PyTorch's allocator.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/strides.h>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>
#include <torch/library.h>
#include <unistd.h>

namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr c10::DeviceType mock = c10::DeviceType::PrivateUse1;
constexpr std::int64_t context_bytes = 10'000'000;
constexpr std::int64_t workspace_bytes = 8'000'000;  // from the allocator, by the first product
constexpr std::int64_t kernel_bytes = 5'000'000;     // beside it, by the first tanh
constexpr auto copy_cost = 2ms;
constexpr auto operator_cost = 5ms;

struct State {
  std::chrono::milliseconds queued{};
  std::function<void()> hold;  // must return before what is queued can start
  c10::CachingDeviceAllocator::DeviceStats stats;
  c10::CachingAllocator::Stat& bytes() { return stats.allocated_bytes[0]; }
};
std::array<State, 2> devices;
c10::DeviceIndex current = 0;
bool is_in_operator = false;
std::int64_t driver_bytes = 0;

bool has_driver() { return std::getenv("MOCK_DRIVER") != nullptr; }

State& state_of(c10::DeviceIndex index) { return devices.at(static_cast<unsigned char>(index)); }

std::int64_t total_bytes() { return std::stoll(std::getenv("MOCK_BYTES")); }

std::int64_t used_by_others() {
  std::int64_t used = 0;
  for (const fs::directory_entry& file : fs::directory_iterator(std::getenv("MOCK_FOLDER"))) {
    const int pid = std::stoi(file.path().filename());
    std::int64_t bytes = 0;
    if (pid != ::getpid() && ::kill(pid, 0) == 0) std::ifstream(file.path()) >> bytes;
    used += bytes;
  }
  return used;
}

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    const std::int64_t others = used_by_others();
    TORCH_CHECK(others == 0 || std::getenv("MOCK_EXCLUSIVE") == nullptr, "the mock is busy");
    State& state = state_of(current);
    const auto bytes = static_cast<std::int64_t>(size);
    const std::int64_t needed = state.bytes().current + bytes;
    TORCH_CHECK(others + context_bytes + needed <= total_bytes(), "mock out of memory");
    state.bytes().increase(size);
    std::int64_t& reserved = state.stats.reserved_bytes[0].current;
    reserved = std::max(reserved, needed);
    record();
    auto* block = new Block{std::vector<char>(size + 1), &state};
    return {block->data.data(), block, release, {mock, current}};
  }

  void record() {
    has_context_ = true;
    std::ofstream(fs::path(std::getenv("MOCK_FOLDER")) / std::to_string(::getpid())) << used();
  }

  bool initialized() override { return has_context_; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    State& state = state_of(current);
    state.stats.reserved_bytes[0].current = state.bytes().current;
    record();
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    TORCH_CHECK(has_context_, "the allocator has not started");
    return state_of(index).stats;
  }
  void resetPeakStats(c10::DeviceIndex index) override { state_of(index).bytes().reset_peak(); }
  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex /*index*/) override {
    return {total_bytes() - used_by_others() - used(), total_bytes()};
  }
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  struct Block {
    std::vector<char> data;
    State* owner;
  };

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    block->owner->bytes().decrease(block->data.size() - 1);
  }
  static std::int64_t used() {
    return context_bytes + driver_bytes + state_of(current).stats.reserved_bytes[0].current;
  }

  bool has_context_ = false;
};
Allocator allocator;

struct Guard final : c10::impl::NoOpDeviceGuardImpl<mock> {
  c10::Device exchangeDevice(c10::Device device) const override {
    return {mock, std::exchange(current, device.has_index() ? device.index() : current)};
  }
  c10::Device getDevice() const override { return {mock, current}; }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  c10::DeviceIndex deviceCount() const noexcept override { return devices.size(); }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    if (const auto hold = std::exchange(state_of(index).hold, nullptr)) hold();
    std::this_thread::sleep_for(std::exchange(state_of(index).queued, 0ms));
  }

  // Autograd wants each device to have a stream of its own.
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, {mock, device.has_index() ? device.index() : current});
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}

  // An event is the work that was queued before it.
  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    *event = new double(static_cast<double>(state_of(current).queued.count()));
  }
  bool queryEvent(void* /*event*/) const override { return true; }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<double*>(event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    return *static_cast<double*>(end) - *static_cast<double*>(start);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
};

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> /*format*/) {
  return empty_strided(sizes, c10::contiguous_strides(sizes), dtype, layout, device, pinned);
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  const auto on_host = [](const at::Tensor& tensor) {
    return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
  };
  on_host(to).copy_(on_host(from));
  if (!is_in_operator) state_of((to.is_cpu() ? from : to).device().index()).queued += copy_cost;
  return to;
}

/// For the outputs of operators, so it keeps no values.
const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) {
    const at::Tensor fresh = empty(sizes, tensor.scalar_type(), {}, tensor.device(), {}, format);
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, fresh.strides(), 0);
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature
}

void take_libraries_memory(const std::string& name) {
  if (name == "aten::mm") {
    static const auto* const workspace = new c10::DataPtr(allocator.allocate(workspace_bytes));
    TORCH_CHECK(workspace->get() != nullptr);
  }
  if (name.starts_with("aten::tanh")) {
    driver_bytes = kernel_bytes;
    allocator.record();
  }
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<c10::Device> device;
  for (const c10::IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    const at::Tensor& tensor = argument.toTensor();
    if (tensor.is_cpu() && tensor.dim() == 0) continue;
    TORCH_CHECK(tensor.device() == device.value_or(tensor.device()), "tensors on two devices");
    device = tensor.device();
  }
  state_of(device ? device->index() : current).queued += operator_cost;
  if (has_driver()) take_libraries_memory(op.schema().name());
  // The file tells a test that attention would have been free to choose cuDNN.
  if (const char* file = std::getenv("MOCK_CUDNN_FILE");
      file != nullptr && op.schema().name() == "aten::bmm" &&
      at::globalContext().userEnabledCuDNNSDP()) {
    std::ofstream(file) << "allowed";
  }
  if (op.schema().name() == "aten::_local_scalar_dense") Guard().synchronizeDevice(current);
  is_in_operator = true;
  at::native::cpu_fallback(op, stack);
  is_in_operator = false;
}

const bool registered = [] {
  c10::register_privateuse1_backend("mock");
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(mock, &allocator);
  return true;
}();

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

bool shardprof_has_cuda_driver() { return has_driver(); }

int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return 0;
}

int cuDeviceGetName(char* name, int size, int /*device*/) {
  std::snprintf(name, size, "Mock GPU");
  return 0;
}

int cuDeviceGetPCIBusId(char* id, int size, int device) {
  std::snprintf(id, size, "0000:0%d:00.0", device);
  return 0;
}

int cuDeviceGetUuid_v2(unsigned char* uuid, int device) {
  const char* first = std::getenv("MOCK_FIRST_UUID");
  uuid[0] = device + (first != nullptr ? std::stoi(first) : 0);
  return 0;
}

int cuMemAlloc_v2(std::uint64_t* address, std::uint64_t bytes) {
  *address = bytes;
  driver_bytes += static_cast<std::int64_t>(bytes);
  allocator.record();
  return 0;
}

int cuMemFree_v2(std::uint64_t address) {
  driver_bytes -= static_cast<std::int64_t>(address);
  allocator.record();
  return 0;
}

int cuLaunchHostFunc(void* /*stream*/, void (*function)(void*), void* data) {
  state_of(current).hold = [function, data] { function(data); };
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", [](const at::Tensor& from, const at::Tensor& to) {
    return copy_from(from, resize(to, from.sizes(), {}), false);
  });
  library.impl("resize_", resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  // Left to themselves, these would call their variants that take an output.
  for (const char* name : {"add.Tensor", "add_.Tensor", "addmm", "mm", "_softmax"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

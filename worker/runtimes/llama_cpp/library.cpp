#include "worker/runtimes/llama_cpp/library.hpp"

#include <filesystem>
#include <mutex>
#include <regex>

#include "common/llama_log.hpp"
#include "common/text.hpp"

namespace shardprof::llama {
namespace {

msg::Setup process_setup;
std::function<void(const std::string&)> on_abort;
Allocations* allocations = nullptr;

/// A backend may log from a thread of its own.
struct Logged {
  std::mutex mutex;
  int readers = 0;
  std::string text;
  std::vector<std::string> errors;
} logged;

void keep_log(int level, const char* text, void* /*data*/) {
  const std::scoped_lock lock(logged.mutex);
  if (logged.readers == 0) return;
  logged.text += text;
  if (level == api::error_level) logged.errors.push_back(trim(text));
}

std::string this_llama_cpp() {
  return "the llama.cpp in " +
         std::filesystem::read_symlink("/proc/self/exe").parent_path().string();
}

template <typename Signature>
Signature* function_of(api::Registry* backend, const char* name) {
  if (backend == nullptr) return nullptr;
  return reinterpret_cast<Signature*>(api::ggml_backend_reg_get_proc_address(backend, name));
}

struct DeviceMemory {
  std::size_t free_bytes = 0;
  std::size_t total_bytes = 0;

  explicit DeviceMemory(api::Device* device) {
    api::ggml_backend_dev_memory(device, &free_bytes, &total_bytes);
  }
};

void add_server(const std::string& address) {
  auto* add = function_of<api::Registry*(const char*)>(api::ggml_backend_reg_by_name("RPC"),
                                                       "ggml_backend_rpc_add_server");
  if (add == nullptr) {
    throw Error(this_llama_cpp() + " has no RPC backend, so it cannot reach " + address +
                "; build it with -DGGML_RPC=ON");
  }
  subject() = "the rpc-server at " + address;
  api::Registry* server = add(address.c_str());
  if (server == nullptr) {
    throw Error("no rpc-server of this version answers at " + address +
                " with a device; start one there, and name its device with -d");
  }
  if (api::ggml_backend_reg_dev_count(server) != 1)
    throw Error(subject() + " offers several devices; start one for each with its -d");
  if (DeviceMemory(api::ggml_backend_reg_dev_get(server, 0)).total_bytes == 0) {
    throw Error(subject() +
                " offers no usable device: its own has no memory, as a BLAS library has none; "
                "start it with -d CPU, or with a GPU's name");
  }
  api::ggml_backend_register(server);
}

bool helps_cpu(api::Device* device) {
  return api::ggml_backend_buft_is_host(api::ggml_backend_dev_buffer_type(device));
}

Device device_of(api::BufferType* type) {
  if (api::ggml_backend_buft_is_host(type)) return nullptr;
  api::Device* device = api::ggml_backend_buft_get_device(type);
  return device == nullptr || helps_cpu(device) ? nullptr : device;
}

std::vector<api::Device*> all_devices() {
  std::vector<api::Device*> devices(api::ggml_backend_dev_count());
  for (std::size_t i = 0; i < devices.size(); ++i) devices[i] = api::ggml_backend_dev_get(i);
  return devices;
}

api::Registry* cpu_backend() {
  api::Device* cpu = api::ggml_backend_dev_by_name("CPU");
  if (cpu == nullptr) throw Error(this_llama_cpp() + " has no backend for this CPU");
  return api::ggml_backend_dev_backend_reg(cpu);
}

std::string cpu_features() {
  auto* features_of =
      function_of<const char* const*(api::Registry*)>(cpu_backend(), "ggml_backend_get_features");
  std::vector<std::string> names;
  // Each name is followed by its value.
  for (const char* const* name = features_of(cpu_backend()); *name != nullptr; name += 2)
    names.emplace_back(*name);
  return join(names, " ");
}

msg::AcceleratorInfo describe_accelerator(Device device) {
  // The backend stays, so that its own memory is not counted as free.
  if (api::ggml_backend_dev_init(device, nullptr) == nullptr)
    throw Error(name_of(device) + " cannot be used");
  const auto [free_bytes, total_bytes] = DeviceMemory(device);
  return {.name = api::ggml_backend_dev_description(device),
          .total_bytes = total_bytes,
          .free_bytes = free_bytes,
          .count = static_cast<int>(
              api::ggml_backend_reg_dev_count(api::ggml_backend_dev_backend_reg(device))),
          // llama.cpp too can use only what others leave free.
          .process_bytes = total_bytes - std::min(free_bytes, total_bytes)};
}

}  // namespace

void set_up(const msg::Setup& request, std::function<void(const std::string&)> last_words) {
  volunteer_for_oom_kill();
  process_setup = request;
  on_abort = std::move(last_words);
  api::llama_log_set(keep_log, nullptr);
  api::ggml_set_abort_callback([](const char* message) {
    on_abort("llama.cpp has aborted on " + subject() + ": " + valid_utf8(trim(message)));
  });
  subject() = "its backends";
  api::ggml_backend_load_all();
  std::ranges::for_each(settings().rpc_servers, add_server);
}

std::string& subject() {
  static std::string text;
  return text;
}

int threads() { return std::max(process_setup.threads, 1); }

const LlamaSettings& settings() { return process_setup.llama_cpp.value(); }

api::ThreadPool* thread_pool(int threads) {
  static std::map<int, api::ThreadPool*> pools;
  if (!pools.contains(threads)) {
    api::Opaque parameters{};
    api::ggml_threadpool_params_init(&parameters, threads);
    pools[threads] = function_of<api::ThreadPool*(api::Opaque*)>(
        cpu_backend(), "ggml_threadpool_new")(&parameters);
  }
  return pools[threads];
}

int cache_type(const std::string& name) {
  constexpr int last_type = 30;  // This is bf16's number in every GGUF file.
  for (int type = 0; type <= last_type; ++type) {
    const char* own = api::ggml_type_name(type);
    if (own != nullptr && name == own) return type;
  }
  throw Error("llama.cpp has no cache type " + name);
}

Device find_device(const std::string& name) {
  std::string wanted = lower_case(name);
  std::erase(wanted, ':');
  for (api::Device* device : all_devices()) {
    const std::string own = lower_case(api::ggml_backend_dev_name(device));
    if (own == wanted || own == wanted + "0") return helps_cpu(device) ? nullptr : device;
  }
  throw Error("llama.cpp has no device " + name + "; it lists " +
              join(all_devices(), ", ", api::ggml_backend_dev_name));
}

std::string name_of(Device device) {
  return device != nullptr ? api::ggml_backend_dev_name(device) : "cpu";
}

msg::ListedDevices list_devices() {
  msg::ListedDevices listed;
  for (api::Device* device : all_devices()) {
    const int type = api::ggml_backend_dev_type(device);
    if ((type != api::gpu_type && type != api::integrated_gpu_type) || helps_cpu(device)) continue;
    listed.devices.push_back(
        {name_of(device), api::ggml_backend_reg_name(api::ggml_backend_dev_backend_reg(device)),
         valid_utf8(api::ggml_backend_dev_description(device)), type == api::integrated_gpu_type});
  }
  return listed;
}

msg::RuntimeInfo describe_runtime(const std::string& device_name) {
  Device device = find_device(device_name);
  msg::RuntimeInfo info{
      .blas = "none",
      .cpu_capability = cpu_features(),
      .threads = threads(),
      .device = name_of(device),
      .resident_bytes = ProcFile("/proc/self/status").bytes("VmRSS"),
      .llama_cpp = std::string("ggml ") + api::ggml_version() + ", commit " + api::ggml_commit()};
  for (api::Device* other : all_devices()) {
    if (helps_cpu(other) && name_of(other) != "CPU")
      info.blas = api::ggml_backend_dev_description(other);
  }
  if (device != nullptr) info.accelerator = describe_accelerator(device);
  return info;
}

Log::Log() {
  const std::scoped_lock lock(logged.mutex);
  if (logged.readers++ == 0) {
    logged.text.clear();
    logged.errors.clear();
  }
  start_ = logged.text.size();
  first_error_ = logged.errors.size();
}

Log::~Log() {
  const std::scoped_lock lock(logged.mutex);
  --logged.readers;
}

std::string Log::text() const {
  const std::scoped_lock lock(logged.mutex);
  return logged.text.substr(start_);
}

Error Log::failure(const std::string& what) const {
  const std::scoped_lock lock(logged.mutex);
  const std::span errors = std::span(logged.errors).subspan(first_error_);
  if (errors.empty()) return Error{what};
  const std::size_t after_function = errors[0].find(": ");
  const std::string cause = valid_utf8(
      after_function == std::string::npos ? errors[0] : errors[0].substr(after_function + 2));
  const bool lacks_memory = std::ranges::any_of(errors, [](const std::string& error) {
    return error.find("to allocate") != std::string::npos;
  });
  return Error{what + (lacks_memory ? ", as it is out of memory: " : ": ") + cause};
}

std::map<std::string, std::uint64_t> Log::compute_bytes() const {
  std::map<std::string, Device> owners;
  for (api::Device* other : all_devices()) {
    if (!helps_cpu(other))
      owners[api::ggml_backend_buft_name(api::ggml_backend_dev_buffer_type(other))] = other;
  }
  std::map<std::string, std::uint64_t> bytes;
  for (const auto& [type, own_bytes] : logged_compute_buffers(text()))
    bytes[name_of(owners[type])] += own_bytes;
  if (bytes.empty())
    throw Error("this llama.cpp cannot be measured, as it does not log its compute buffers");
  return bytes;
}

Allocations::Allocations() { allocations = this; }

Allocations::~Allocations() { allocations = nullptr; }

std::vector<msg::PlacedTensor> Allocations::placed() const {
  std::vector<msg::PlacedTensor> all;
  for (const auto& [tensor, type] : tensors) {
    const std::string name = valid_utf8(api::ggml_get_name(tensor));
    const std::optional<CacheTensor> cache = CacheTensor::of(tensor);
    if (name.ends_with("(view)") || (cache && cache->kind == CacheTensor::Kind::constant)) continue;
    all.push_back({name, name_of(device_of(type)),
                   api::ggml_backend_buft_get_alloc_size(type, tensor), cache.has_value()});
  }
  return all;
}

bool Allocations::are_repacked() const {
  return std::ranges::any_of(tensors, [](const auto& entry) {
    return !api::ggml_backend_buft_is_host(entry.second) && device_of(entry.second) == nullptr;
  });
}

std::optional<CacheTensor> CacheTensor::of(const api::Tensor* tensor) {
  static const std::regex pattern(R"((\w+)_l(\d+))");
  std::cmatch found;
  if (!std::regex_match(api::ggml_get_name(tensor), found, pattern)) return std::nullopt;
  const std::string name = found[1];
  CacheTensor cache{std::stoi(found[2])};
  if (name.starts_with("cache_") && name.ends_with('k')) cache.kind = Kind::keys;
  if (name.starts_with("cache_") && name.ends_with('v')) cache.kind = Kind::values;
  if (name.ends_with("_rot")) cache.kind = Kind::constant;  // It turns quantised keys or values.
  return cache;
}

// The program and libllama call these in place of the library's.

extern "C" void llama_log_set(api::LogCallback callback, void* data) {
  if (!on_abort) api::llama_log_set(callback, data);
}

/// Some builds would register each backend again.
extern "C" void ggml_backend_load_all() {
  if (!on_abort) api::ggml_backend_load_all();
}

extern "C" api::Buffer* ggml_backend_alloc_ctx_tensors_from_buft(api::Tensors* tensors,
                                                                 api::BufferType* type) {
  for (api::Tensor* tensor = api::ggml_get_first_tensor(tensors);
       allocations != nullptr && tensor != nullptr;
       tensor = api::ggml_get_next_tensor(tensors, tensor))
    allocations->tensors[tensor] = type;
  return api::ggml_backend_alloc_ctx_tensors_from_buft(tensors, type);
}

/// Weights that are mapped from the file come this way.
extern "C" int ggml_backend_tensor_alloc(api::Buffer* buffer, api::Tensor* tensor, void* address) {
  if (allocations != nullptr)
    allocations->tensors[tensor] = api::ggml_backend_buffer_get_type(buffer);
  return api::ggml_backend_tensor_alloc(buffer, tensor, address);
}

}  // namespace shardprof::llama

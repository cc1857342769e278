#include "worker/runtimes/llama_cpp/library.hpp"

#include <cmath>
#include <filesystem>
#include <ggml-cpp.h>
#include <iomanip>
#include <sstream>

#include "common/text.hpp"

namespace shardprof::llama {
namespace {

msg::Setup process_setup;

void ignore_log(ggml_log_level /*level*/, const char* /*text*/, void* /*data*/) {}

/// Another version may return a longer struct, which must not overrun the stack.
template <typename Parameters>
Parameters defaults_from(Parameters (*function)()) {
  struct Roomy {
    Parameters parameters;
    std::array<char, 1024> rest;
  };
  // NOLINTNEXTLINE(bugprone-casting-through-void): both are returned through a hidden pointer
  return reinterpret_cast<Roomy (*)()>(reinterpret_cast<void*>(function))().parameters;
}

std::filesystem::path library_folder() {
  Dl_info found{};
  ::dladdr(::dlsym(RTLD_NEXT, "llama_backend_init"), &found);
  return std::filesystem::path(found.dli_fname).parent_path();
}

/// Its structs change more often than its version, so their defaults must lie where we expect too.
void check_version() {
  const llama_context_params context = defaults_from(llama_context_default_params);
  const llama_model_params model = defaults_from(llama_model_default_params);
  if (std::string_view(ggml_version()) == SHARDPROF_GGML_VERSION &&
      context.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_AUTO && context.type_k == GGML_TYPE_F16 &&
      context.type_v == GGML_TYPE_F16 && model.split_mode == LLAMA_SPLIT_MODE_LAYER) {
    return;
  }
  throw Error("the llama.cpp in " + library_folder().string() + " (ggml " + ggml_version() +
              ") is of another version than shardprof was built for (ggml " SHARDPROF_GGML_VERSION
              "); build shardprof for yours with `make LLAMA_CPP=FOLDER`");
}

template <typename Function>
Function* function_of(ggml_backend_reg_t backend, const char* name) {
  void* address = backend != nullptr ? ggml_backend_reg_get_proc_address(backend, name) : nullptr;
  return reinterpret_cast<Function*>(address);
}

void add_server(const std::string& address) {
  auto* add = function_of<ggml_backend_reg_t(const char*)>(ggml_backend_reg_by_name("RPC"),
                                                           "ggml_backend_rpc_add_server");
  if (add == nullptr) {
    throw Error("the llama.cpp in " + library_folder().string() +
                " has no RPC backend, so it cannot reach " + address +
                "; docs/llama-cpp.md says how to get one");
  }
  ggml_backend_reg_t server = add(address.c_str());
  if (server == nullptr)
    throw Error("no rpc-server of this version answers at " + address + "; start one there");
  if (ggml_backend_reg_dev_count(server) != 1) {
    throw Error("the rpc-server at " + address +
                " offers several devices; start one for each with its --device");
  }
  ggml_backend_register(server);
}

bool helps_cpu(ggml_backend_dev_t device) {
  const auto type = ggml_backend_dev_type(device);
  return type == GGML_BACKEND_DEVICE_TYPE_CPU || type == GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

std::vector<ggml_backend_dev_t> all_devices() {
  std::vector<ggml_backend_dev_t> devices(ggml_backend_dev_count());
  for (std::size_t i = 0; i < devices.size(); ++i) devices[i] = ggml_backend_dev_get(i);
  return devices;
}

ggml_backend_reg_t cpu_backend() {
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (cpu == nullptr)
    throw Error("the llama.cpp in " + library_folder().string() + " has no backend for this CPU");
  return ggml_backend_dev_backend_reg(cpu);
}

std::string cpu_features() {
  auto* features_of = function_of<ggml_backend_feature*(ggml_backend_reg_t)>(
      cpu_backend(), "ggml_backend_get_features");
  std::vector<std::string> names;
  for (const auto* feature = features_of(cpu_backend()); feature->name != nullptr; ++feature)
    names.emplace_back(feature->name);
  return join(names, " ");
}

msg::AcceleratorInfo describe_accelerator(Device device) {
  const ggml_backend_ptr in_use(ggml_backend_dev_init(device, nullptr));
  if (!in_use) throw Error(name_of(device) + " cannot be used");
  ggml_backend_dev_props properties{};
  ggml_backend_dev_get_props(device, &properties);
  return {
      .name = properties.description,
      .total_bytes = properties.memory_total,
      .free_bytes = properties.memory_free,
      .count = static_cast<int>(ggml_backend_reg_dev_count(ggml_backend_dev_backend_reg(device))),
      .bus_id = properties.device_id != nullptr ? properties.device_id : "",
      // llama.cpp too can use only what others leave free.
      .process_bytes =
          properties.memory_total - std::min(properties.memory_free, properties.memory_total)};
}

}  // namespace

void set_up(const msg::Setup& request) {
  volunteer_for_oom_kill();
  process_setup = request;
  llama_log_set(ignore_log, nullptr);
  check_version();
  ggml_backend_load_all_from_path(library_folder().c_str());
  llama_backend_init();
  std::ranges::for_each(settings().rpc_servers, add_server);
}

int threads() { return std::max(process_setup.threads, 1); }

const LlamaSettings& settings() { return process_setup.llama_cpp.value(); }

ggml_threadpool_t thread_pool() {
  static ggml_threadpool_t pool = [] {
    ggml_threadpool_params parameters = ggml_threadpool_params_default(threads());
    return function_of<decltype(ggml_threadpool_new)>(cpu_backend(),
                                                      "ggml_threadpool_new")(&parameters);
  }();
  return pool;
}

ggml_type cache_type(const std::string& name) {
  for (int type = 0; type < GGML_TYPE_COUNT; ++type) {
    const char* own = ggml_type_name(static_cast<ggml_type>(type));
    if (own != nullptr && name == own) return static_cast<ggml_type>(type);
  }
  throw Error("llama.cpp has no cache type " + name);
}

Device find_device(const std::string& name) {
  std::string wanted = lower_case(name);
  std::erase(wanted, ':');
  for (ggml_backend_dev_t device : all_devices()) {
    const std::string own = lower_case(ggml_backend_dev_name(device));
    if (own == wanted || own == wanted + "0") return helps_cpu(device) ? nullptr : device;
  }
  throw Error("llama.cpp has no device " + name + "; it lists " +
              join(all_devices(), ", ", ggml_backend_dev_name));
}

std::string name_of(Device device) {
  return device != nullptr ? ggml_backend_dev_name(device) : "cpu";
}

Device device_of(ggml_backend_buffer_t buffer) {
  if (ggml_backend_buffer_is_host(buffer)) return nullptr;
  ggml_backend_dev_t device = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(buffer));
  return device == nullptr || helps_cpu(device) ? nullptr : device;
}

msg::RuntimeInfo describe_runtime(const std::string& device_name) {
  Device device = find_device(device_name);
  msg::RuntimeInfo info{
      .blas = "none",
      .cpu_capability = cpu_features(),
      .threads = threads(),
      .device = name_of(device),
      .resident_bytes = ProcFile("/proc/self/status").bytes("VmRSS"),
      .llama_cpp = std::string("ggml ") + ggml_version() + ", commit " + ggml_commit()};
  if (ggml_backend_dev_t helper = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_ACCEL))
    info.blas = ggml_backend_dev_description(helper);
  if (device != nullptr) info.accelerator = describe_accelerator(device);
  return info;
}

Log::Log() {
  llama_log_set(
      [](ggml_log_level level, const char* text, void* data) {
        auto& log = *static_cast<Log*>(data);
        log.text_ += text;
        if (level == GGML_LOG_LEVEL_ERROR) log.errors_.push_back(trim(text));
      },
      this);
}

Log::~Log() { llama_log_set(ignore_log, nullptr); }

Error Log::failure(const std::string& what) const {
  if (errors_.empty()) return Error{what};
  const std::string& first = errors_.front();
  const std::size_t after_function = first.find(": ");
  const std::string cause =
      valid_utf8(after_function == std::string::npos ? first : first.substr(after_function + 2));
  const bool lacks_memory = std::ranges::any_of(errors_, [](const std::string& error) {
    return error.find("to allocate") != std::string::npos;
  });
  return Error{what + (lacks_memory ? ", as it is out of memory: " : ": ") + cause};
}

std::uint64_t Log::compute_bytes(Device device) const {
  std::map<std::string, Device> owners;
  for (ggml_backend_dev_t other : all_devices()) {
    if (!helps_cpu(other))
      owners[ggml_backend_buft_name(ggml_backend_dev_buffer_type(other))] = other;
  }
  constexpr std::string_view mark = " compute buffer size =";
  std::map<std::string, double> mebibytes;  // a buffer that backends share can be logged by each
  for (const std::string& line : split(text_, '\n')) {
    const std::size_t at = line.find(mark);
    const std::size_t name_at = line.find(' ');
    if (at != std::string::npos)
      mebibytes[trim(line.substr(name_at, at - name_at))] =
          std::stod(line.substr(at + mark.size()));
  }
  if (mebibytes.empty()) throw Error("this version of llama.cpp does not log its compute buffers");
  double total = 0;
  for (const auto& [name, size] : mebibytes) total += owners[name] == device ? size : 0;
  return std::llround(total * (1 << 20));
}

bool Log::has_window(int block) const {
  std::ostringstream start;
  start << "layer " << std::setw(3) << block << " assigned to device ";
  const std::size_t at = text_.find(start.str());
  return at != std::string::npos &&
         std::string_view(text_).substr(at, text_.find('\n', at) - at).ends_with("is_swa = 1");
}

}  // namespace shardprof::llama

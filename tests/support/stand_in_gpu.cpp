// A backend for llama.cpp whose devices it takes for GPUs, though they are the CPU and its memory.
//
// Like CUDA's, they compute the CPU's large products too, overlap micro-batches, have a buffer in
// the host's memory, and refuse to allocate more than they have. llama.cpp loads it from
// $GGML_BACKEND_PATH. $STAND_IN_MIB lists each device's memory, and $STAND_IN_KERNELS may name a
// quicker libggml-cpu than the program's own.
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <dlfcn.h>
#include <ggml-backend-impl.h>
#include <sstream>
#include <string>

namespace {

struct Gpu {
  std::string name;
  std::size_t total_bytes = 0;
  std::size_t used_bytes = 0;
  ggml_backend_device device{};
  ggml_backend_buffer_type buffers{};
};

std::deque<Gpu> gpus;
ggml_backend_buffer_type host_buffers;
void (*free_cpu_buffer)(ggml_backend_buffer_t) = nullptr;

Gpu& gpu_of(ggml_backend_dev_t device) { return *static_cast<Gpu*>(device->context); }

ggml_backend_t new_cpu_backend() {
  const char* kernels = std::getenv("STAND_IN_KERNELS");
  void* library = kernels != nullptr ? ::dlopen(kernels, RTLD_NOW | RTLD_DEEPBIND) : RTLD_DEFAULT;
  ggml_backend_t cpu =
      reinterpret_cast<ggml_backend_t (*)()>(::dlsym(library, "ggml_backend_cpu_init"))();
  reinterpret_cast<void (*)(ggml_backend_t, int)>(
      ::dlsym(library, "ggml_backend_cpu_set_n_threads"))(cpu, 1);
  return cpu;
}

ggml_backend_buffer_t allocate_on_host(ggml_backend_buffer_type_t type, std::size_t bytes) {
  ggml_backend_buffer_t buffer =
      ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), bytes);
  buffer->buft = type;
  return buffer;
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, std::size_t bytes) {
  Gpu& gpu = gpu_of(type->device);
  if (gpu.used_bytes + bytes > gpu.total_bytes) return nullptr;
  gpu.used_bytes += bytes;
  ggml_backend_buffer_t buffer = allocate_on_host(type, bytes);
  free_cpu_buffer = buffer->iface.free_buffer;
  buffer->iface.free_buffer = [](ggml_backend_buffer_t own) {
    gpu_of(own->buft->device).used_bytes -= own->size;
    free_cpu_buffer(own);
  };
  return buffer;
}

ggml_backend_t new_backend(ggml_backend_dev_t device, const char* /*parameters*/) {
  static ggml_guid guid{1};
  const ggml_backend_i interface{
      .get_name = [](ggml_backend_t own) { return gpu_of(own->device).name.c_str(); },
      .free =
          [](ggml_backend_t own) {
            ggml_backend_free(static_cast<ggml_backend_t>(own->context));
            delete own;
          },
      .graph_compute =
          [](ggml_backend_t own, ggml_cgraph* graph) {
            return ggml_backend_graph_compute(static_cast<ggml_backend_t>(own->context), graph);
          },
      .event_record = [](ggml_backend_t, ggml_backend_event_t) {},
      .event_wait = [](ggml_backend_t, ggml_backend_event_t) {}};
  return new ggml_backend{&guid, interface, device, new_cpu_backend()};
}

void tell_memory(ggml_backend_dev_t device, std::size_t* free_bytes, std::size_t* total_bytes) {
  *total_bytes = gpu_of(device).total_bytes;
  *free_bytes = *total_bytes - gpu_of(device).used_bytes;
}

void tell_properties(ggml_backend_dev_t device, ggml_backend_dev_props* properties) {
  properties->name = properties->description = gpu_of(device).name.c_str();
  properties->type = GGML_BACKEND_DEVICE_TYPE_GPU;
  tell_memory(device, &properties->memory_free, &properties->memory_total);
  properties->caps = {.async = true, .host_buffer = true, .events = true, .mmap_support = true};
}

bool takes_from_cpu(ggml_backend_dev_t /*device*/, const ggml_tensor* node) {
  const std::int64_t tokens = node->op == GGML_OP_GET_ROWS     ? 0
                              : node->op == GGML_OP_MUL_MAT    ? node->ne[1]
                              : node->op == GGML_OP_MUL_MAT_ID ? node->ne[2]
                                                               : ggml_nrows(node);
  return tokens >= 32;
}

const ggml_backend_device_i device_interface{
    .get_name = [](ggml_backend_dev_t own) { return gpu_of(own).name.c_str(); },
    .get_description = [](ggml_backend_dev_t) { return "stand-in"; },
    .get_memory = tell_memory,
    .get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; },
    .get_props = tell_properties,
    .init_backend = new_backend,
    .get_buffer_type = [](ggml_backend_dev_t own) { return &gpu_of(own).buffers; },
    .get_host_buffer_type = [](ggml_backend_dev_t) { return &host_buffers; },
    .supports_op = [](ggml_backend_dev_t, const ggml_tensor*) { return true; },
    .supports_buft = [](ggml_backend_dev_t own,
                        ggml_backend_buffer_type_t type) { return type == &gpu_of(own).buffers; },
    .offload_op = takes_from_cpu,
    .event_new = [](ggml_backend_dev_t own) { return new ggml_backend_event{own, nullptr}; },
    .event_free = [](ggml_backend_dev_t, ggml_backend_event_t event) { delete event; },
    .event_synchronize = [](ggml_backend_dev_t, ggml_backend_event_t) {}};

}  // namespace

extern "C" ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg registry{
      GGML_BACKEND_API_VERSION,
      {.get_name = [](ggml_backend_reg_t) { return "GPU"; },
       .get_device_count = [](ggml_backend_reg_t) { return gpus.size(); },
       .get_device = [](ggml_backend_reg_t, std::size_t index) { return &gpus[index].device; }},
      nullptr};
  if (!gpus.empty()) return &registry;
  const char* listed = std::getenv("STAND_IN_MIB");
  std::istringstream sizes(listed != nullptr ? listed : "1024");
  for (std::string size; std::getline(sizes, size, ',');) {
    Gpu& gpu = gpus.emplace_back("GPU" + std::to_string(gpus.size()), std::stoull(size) << 20);
    gpu.device = {device_interface, &registry, &gpu};
    gpu.buffers = {
        {.get_name =
             [](ggml_backend_buffer_type_t own) { return gpu_of(own->device).name.c_str(); },
         .alloc_buffer = allocate,
         .get_alignment = [](ggml_backend_buffer_type_t) { return std::size_t{64}; }},
        &gpu.device,
        nullptr};
  }
  host_buffers = {ggml_backend_cpu_buffer_type()->iface, &gpus.at(0).device, nullptr};
  host_buffers.iface.get_name = [](ggml_backend_buffer_type_t) { return "GPU_Host"; };
  host_buffers.iface.alloc_buffer = allocate_on_host;
  return &registry;
}

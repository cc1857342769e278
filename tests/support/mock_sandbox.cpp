// For LD_PRELOAD. As under gVisor, a process has no smaps_rollup, and no figures in its status.
#include <dlfcn.h>
#include <string_view>

namespace {

const char* replaced(const char* path) {
  if (std::string_view(path) == "/proc/self/smaps_rollup") return "/proc/self/absent";
  return std::string_view(path) == "/proc/self/status" ? "/dev/null" : path;
}

template <typename Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

}  // namespace

// Named by their symbols, as the system's headers declare them with other types.
void* open_file(const char* path, const char* mode) asm("fopen64");
int read_status(const char* path, void* status) asm("stat");
int read_status_before_glibc_2_33(int version, const char* path, void* status) asm("__xstat");

void* open_file(const char* path, const char* mode) {
  return original<decltype(open_file)>("fopen64")(replaced(path), mode);
}

int read_status(const char* path, void* status) {
  return original<decltype(read_status)>("stat")(replaced(path), status);
}

int read_status_before_glibc_2_33(int version, const char* path, void* status) {
  return original<decltype(read_status_before_glibc_2_33)>("__xstat")(version, replaced(path),
                                                                      status);
}

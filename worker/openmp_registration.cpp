// LLVM's OpenMP runtime records itself in /dev/shm/__KMP_REGISTERED_LIB_<pid>_<uid> and removes
// the file only on a normal exit, so every killed worker would leave one. No cleaner can be relied
// on when the orchestrator is killed too. This shm_open, which the dynamic linker prefers to the C
// library's, gives the runtime anonymous memory instead.
#include <cerrno>
#include <dlfcn.h>
#include <fcntl.h>
#include <string_view>
#include <sys/mman.h>

extern "C" int shm_open(const char* name, int flags, mode_t mode) {
  if (!std::string_view(name).starts_with("/__KMP_REGISTERED_LIB_")) {
    return reinterpret_cast<decltype(&shm_open)>(::dlsym(RTLD_NEXT, "shm_open"))(name, flags, mode);
  }
  if ((flags & O_CREAT) != 0) return ::memfd_create("openmp", MFD_CLOEXEC);
  errno = ENOENT;
  return -1;
}

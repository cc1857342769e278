#pragma once

#include <dlfcn.h>

#include <string>

#include "common/error.hpp"

namespace shardprof {

/// A C library that a machine may lack, such as a driver's. It is never unloaded.
class OptionalLibrary {
 public:
  explicit OptionalLibrary(const char* name) : name_(name), handle_(::dlopen(name, RTLD_LAZY)) {}

  bool is_installed() const { return handle_ != nullptr; }
  bool has(const char* function) const {
    return is_installed() && ::dlsym(handle_, function) != nullptr;
  }

  /// Throws if there is no such function.
  template <typename Result = int, typename... Arguments>
  Result call(const char* function, Arguments... arguments) const {
    if (!is_installed()) throw Error(name_ + " is not installed");
    void* address = ::dlsym(handle_, function);
    if (address == nullptr) throw Error(name_ + " lacks " + function);
    return reinterpret_cast<Result (*)(Arguments...)>(address)(arguments...);
  }

 private:
  std::string name_;
  void* handle_;
};

}  // namespace shardprof

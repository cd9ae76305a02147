// The part of ACL, the CANN runtime, that launches a kernel. It is found with dlopen, so building
// the handler needs no CANN headers; the types below mirror those of acl/acl_rt.h.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace jaxnorm::acl {

using Status = int32_t;
using Binary = struct OpaqueBinary*;
using Function = struct OpaqueFunction*;
using Stream = struct OpaqueStream*;

constexpr Status kSuccess = 0;
constexpr int32_t kDeviceVectorCores = 201;  // ACL_DEV_ATTR_VECTOR_CORE_NUM
constexpr int32_t kLaunchUbBytes = 2;        // the attribute that sizes the unified buffer

struct LaunchAttribute {
  int32_t id;
  uint32_t value[4];  // A 16-byte union; the UB size is its first word.
};

struct LaunchConfig {
  LaunchAttribute* attributes;
  size_t count;
};

// An opened libascendcl.so. A failure throws std::runtime_error with ACL's own message.
class Library {
 public:
  explicit Library(const char* path) : handle_(dlopen(path, RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw std::runtime_error(dlerror());
    Find(recent_error_, "aclGetRecentErrMsg");
    Find(get_soc_name_, "aclrtGetSocName");
    Find(get_device_, "aclrtGetDevice");
    Find(get_device_info_, "aclrtGetDeviceInfo");
    Find(load_binary_, "aclrtBinaryLoadFromData");
    Find(get_function_, "aclrtBinaryGetFunction");
    Find(launch_, "aclrtLaunchKernelWithHostArgs");
  }

  // Null if ACL cannot tell.
  const char* ChipName() const { return get_soc_name_.address(); }

  int32_t CurrentDevice() const {
    int32_t device = 0;
    Call(get_device_, &device);
    return device;
  }

  int64_t VectorCores(uint32_t device) const {
    int64_t cores = 0;
    Call(get_device_info_, device, kDeviceVectorCores, &cores);
    return cores;
  }

  // Loads onto the current device.
  Binary LoadBinary(const std::string& image) const {
    Binary binary = nullptr;
    Call(load_binary_, image.data(), image.size(), nullptr, &binary);
    return binary;
  }

  Function GetFunction(Binary binary, const std::string& name) const {
    Function function = nullptr;
    Call(get_function_, binary, name.c_str(), &function);
    return function;
  }

  void Launch(Function function, uint32_t blocks, uint32_t ub_bytes, Stream stream,
              void* arguments, size_t argument_bytes) const {
    LaunchAttribute ub{kLaunchUbBytes, {ub_bytes}};
    LaunchConfig config{&ub, 1};
    Call(launch_, function, blocks, stream, &config, arguments, argument_bytes, nullptr, 0u);
  }

 private:
  template <typename Signature>
  struct Symbol {
    Signature* address = nullptr;
    const char* name = nullptr;
  };

  template <typename Signature>
  void Find(Symbol<Signature>& symbol, const char* name) {
    symbol = {reinterpret_cast<Signature*>(dlsym(handle_, name)), name};
    if (!symbol.address) throw std::runtime_error(std::string("this CANN release has no ") + name);
  }

  template <typename Signature, typename... Arguments>
  void Call(const Symbol<Signature>& symbol, Arguments... arguments) const {
    const Status status = symbol.address(arguments...);
    if (status == kSuccess) return;
    const char* message = recent_error_.address();
    throw std::runtime_error(std::string(symbol.name) + " failed with ACL error " +
                             std::to_string(status) + ": " + (message ? message : "no message"));
  }

  void* handle_;
  Symbol<const char*()> recent_error_;
  Symbol<const char*()> get_soc_name_;
  Symbol<Status(int32_t*)> get_device_;
  Symbol<Status(uint32_t, int32_t, int64_t*)> get_device_info_;
  Symbol<Status(const void*, size_t, const void*, Binary*)> load_binary_;
  Symbol<Status(Binary, const char*, Function*)> get_function_;
  Symbol<Status(Function, uint32_t, Stream, LaunchConfig*, void*, size_t, void*, size_t)> launch_;
};

}  // namespace jaxnorm::acl

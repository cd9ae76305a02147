// A stand-in for libascendcl.so. Its device binaries are host libraries built from kernel.cc, and
// a launch runs their blocks one after another on checked cores before it returns.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <string>

#include "call.h"
#include "core.h"

namespace emulator {
namespace {

// Few, so that small inputs already take each core several times round its pipeline.
constexpr int64_t kVectorCores = 3;
constexpr int32_t kErrorCode = 500000;

// These restate ACL's ABI without the handler's header, so that a slip in either one shows.
constexpr int32_t kVectorCoresAttribute = 201, kUbBytesAttribute = 2;
struct LaunchAttribute {
  int32_t id;
  union {
    uint32_t ub_bytes;
    uint32_t reserved[4];
  };
};
struct LaunchConfig {
  const LaunchAttribute* attributes;
  size_t count;
};

// Serves as the handle of both a binary and its one function.
struct Binary {
  int32_t device;
  void* library;
};

thread_local std::string recent_error;
std::atomic<int64_t> binaries_loaded;

template <typename Body>
int32_t Report(Body body) {
  try {
    body();
    return 0;
  } catch (const std::exception& fault) {
    recent_error = std::string("emulator: ") + fault.what();
    return kErrorCode;
  }
}

Call& CurrentCall() {
  if (!current_call) Fault("this thread has no device");
  return *current_call;
}

void* OpenLibrary(const void* image, size_t size) {
  // The descriptor stays open: dlopen would take a later library of the same path for this one.
  const int file = memfd_create("kernel", MFD_CLOEXEC);
  if (file < 0 || write(file, image, size) != ssize_t(size)) Fault("cannot store the binary");
  void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  if (library) return library;
  close(file);
  Fault("not a device binary: ", dlerror());
}

size_t UbBytes(const LaunchConfig* config) {
  size_t bytes = 0;
  for (size_t i = 0; config && i < config->count; ++i) {
    if (config->attributes[i].id == kUbBytesAttribute) bytes = config->attributes[i].ub_bytes;
  }
  if (bytes > Core::kCapacity) Fault(bytes, " bytes of UB exceed the core's ", Core::kCapacity);
  return bytes;
}

void Launch(const Binary& binary, uint32_t blocks, size_t ub_bytes, const void* arguments,
            size_t argument_bytes) {
  Call& call = CurrentCall();
  if (binary.device != call.device) Fault("the function was loaded on another device");
  if (blocks == 0) Fault("a launch needs at least one block");
  auto* run_block = reinterpret_cast<RunBlock*>(dlsym(binary.library, "emulator_run_block"));
  for (uint32_t block = 0; block < blocks; ++block) {
    Core core(call.memory, ub_bytes);
    if (!run_block(core, block, arguments, argument_bytes)) {
      Fault(argument_bytes, " bytes of arguments do not fit the kernel's signature");
    }
    core.Finish();
  }
  call.memory.CheckResultsAreWritten();
}

}  // namespace

extern "C" {

const char* aclGetRecentErrMsg() { return recent_error.c_str(); }

const char* aclrtGetSocName() { return "Ascend950 (emulated)"; }

int32_t aclrtGetDevice(int32_t* device) {
  return Report([&] { *device = CurrentCall().device; });
}

int32_t aclrtGetDeviceInfo(uint32_t, int32_t attribute, int64_t* value) {
  return Report([&] {
    if (attribute != kVectorCoresAttribute) Fault("unknown device attribute ", attribute);
    *value = kVectorCores;
  });
}

int32_t aclrtBinaryLoadFromData(const void* image, size_t size, const void*, Binary** binary) {
  return Report([&] {
    *binary = new Binary{CurrentCall().device, OpenLibrary(image, size)};
    ++binaries_loaded;
  });
}

int32_t aclrtBinaryGetFunction(Binary* binary, const char* name, Binary** function) {
  return Report([&] {
    if (!dlsym(binary->library, name)) Fault("the binary has no function ", name);
    *function = binary;
  });
}

int32_t aclrtLaunchKernelWithHostArgs(Binary* function, uint32_t blocks, void* stream,
                                      LaunchConfig* config, void* arguments, size_t argument_bytes,
                                      void*, size_t) {
  return Report([&] {
    if (stream != &CurrentCall()) Fault("the launch is not on XLA's stream");
    Launch(*function, blocks, UbBytes(config), arguments, argument_bytes);
  });
}

int64_t emulator_binaries_loaded() { return binaries_loaded; }

}  // extern "C"
}  // namespace emulator

// What the stand-in platform (platform.cc) and the stand-in ACL (acl.cc) share.
#pragma once

#include <cstdint>

#include "global_memory.h"

namespace emulator {

// The custom call that a thread is inside of. Its address serves as the stream.
struct Call {
  int32_t device = 0;
  GlobalMemory memory;
};

extern thread_local Call* current_call;

}  // namespace emulator

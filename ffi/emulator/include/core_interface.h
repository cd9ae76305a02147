// What an emulated kernel asks of the core it runs on. Kernels are compiled against this small
// interface only, which keeps their builds short; core.h implements it and holds every check.
#pragma once

#include <cstddef>
#include <cstdint>

enum pipe_t { PIPE_V, PIPE_MTE2, PIPE_MTE3 };
enum MEM_TYPE { VV_ALL, VST_VLD, VLD_VST, VST_VST };

namespace emulator {

// `count` runs of `bytes` each, between global memory and the unified buffer (UB).
struct Transfer {
  uint8_t* global;
  size_t ub;
  int64_t count, bytes, global_stride, ub_stride;
};

// The bytes that a vector load reads, and that load's number. No load has the number zero.
struct Loaded {
  const uint8_t* bytes;
  uint32_t load;
};

// A UB address is a plain offset, as on the device. Every method throws on a fault.
class CoreInterface {
 public:
  virtual void CopyIn(const Transfer& transfer) = 0;
  virtual void CopyOut(const Transfer& transfer) = 0;

  // Checks a vector access and returns the bytes it touches. A store's value comes from `load`.
  virtual Loaded VectorLoad(size_t ub, size_t bytes, size_t alignment) = 0;
  virtual uint8_t* VectorStore(size_t ub, size_t bytes, size_t alignment, uint32_t load) = 0;

  virtual void Notify(pipe_t from, pipe_t to, int event) = 0;
  virtual void Wait(pipe_t from, pipe_t to, int event) = 0;
  virtual void Drain(pipe_t pipe) = 0;
  virtual void VectorBarrier(MEM_TYPE type) = 0;

  virtual uint64_t& Control() = 0;  // the CTRL register
  virtual void CheckNarrowing() const = 0;

 protected:
  ~CoreInterface() = default;
};

// Each kernel library exports this as `emulator_run_block`. It returns false, having run nothing,
// if the packed arguments do not have the size that the kernel's signature needs.
using RunBlock = bool(CoreInterface& core, int32_t block, const void* arguments, size_t bytes);

}  // namespace emulator

// Loads, stores, DMA and synchronization: everything that goes through the emulated core.
#pragma once

#include "c_api/registers.h"
#include "core_interface.h"

// The block that this thread is running, and its core.
inline thread_local int32_t block_idx;
namespace emulator {
inline thread_local CoreInterface* core;

constexpr size_t kBlockBytes = 32;

// Kernels hold UB addresses as pointers that start from null and are never dereferenced.
inline size_t Address(const void* ub) { return reinterpret_cast<size_t>(ub); }

// Stores the first `kBytes` of each 32-bit lane under the mask, packed.
template <size_t kBytes, typename T>
void StoreLanes(size_t address, const Register<T>& x, const Mask& mask) {
  int used = kRegisterBytes / 4;
  while (used > 0 && !mask.Covers<uint32_t>(used - 1)) --used;
  uint8_t* memory = core->VectorStore(address, used * kBytes, kBlockBytes, x.load);
  for (int i = 0; i < used; ++i) {
    if (!mask.Covers<uint32_t>(i)) continue;
    __builtin_memcpy(memory + i * kBytes, &x.lane[i], kBytes);
  }
}
}  // namespace emulator

template <typename T>
void asc_loadalign(emulator::Register<T>& result, T* ub, int32_t offset) {
  using namespace emulator;
  const auto [memory, load] = core->VectorLoad(Address(ub + offset), kRegisterBytes, kBlockBytes);
  __builtin_memcpy(result.lane, memory, kRegisterBytes);
  result.load = load;
}

// Reads half a register and spreads it over the even lanes.
template <typename T>
void asc_loadalign_unpack(emulator::Register<T>& result, T* ub, int32_t offset) {
  using namespace emulator;
  const auto [memory, load] =
      core->VectorLoad(Address(ub + offset), kRegisterBytes / 2, kBlockBytes);
  result = {.load = load};
  for (int i = 0; i < result.kLanes / 2; ++i) {
    __builtin_memcpy(&result.lane[2 * i], memory + i * sizeof(T), sizeof(T));
  }
}

template <typename T>
void asc_loadalign_brc_elem(emulator::Register<T>& result, T* ub, int32_t offset) {
  using namespace emulator;
  const auto [memory, load] = core->VectorLoad(Address(ub + offset), sizeof(T), sizeof(T));
  for (T& lane : result.lane) __builtin_memcpy(&lane, memory, sizeof(T));
  result.load = load;
}

template <typename T>
  requires(sizeof(T) == 4)
void asc_storealign(T* ub, const emulator::Register<T>& x, int32_t offset,
                    const vector_bool& mask) {
  emulator::StoreLanes<4>(emulator::Address(ub + offset), x, mask);
}

inline void asc_storealign_pack(uint32_t* ub, const vector_u32& x, int32_t offset,
                                const vector_bool& mask) {
  emulator::StoreLanes<2>(emulator::Address(ub + offset), x, mask);
}

inline void asc_storealign_pack_quarter(uint32_t* ub, const vector_u32& x, int32_t offset,
                                        const vector_bool& mask) {
  emulator::StoreLanes<1>(emulator::Address(ub + offset), x, mask);
}

template <typename T>
void asc_storealign_1st(T* ub, const emulator::Register<T>& x, int32_t offset) {
  using namespace emulator;
  uint8_t* memory = core->VectorStore(Address(ub + offset), sizeof(T), sizeof(T), x.load);
  __builtin_memcpy(memory, x.lane, sizeof(T));
}

enum class asc_load_l2_cache_mode : int {};
enum class asc_store_l2_cache_mode : int {};

// Explicit padding is not modelled: only a literal 0 converts to this.
using NoPadding = decltype(nullptr);

inline void asc_copy_gm2ub_align(uint8_t* ub, uint8_t* global, int64_t count, int64_t bytes,
                                 NoPadding, NoPadding, NoPadding, asc_load_l2_cache_mode,
                                 int64_t global_stride, int64_t ub_stride) {
  emulator::core->CopyIn({global, emulator::Address(ub), count, bytes, global_stride, ub_stride});
}

inline void asc_copy_ub2gm_align(uint8_t* global, uint8_t* ub, int64_t count, int64_t bytes,
                                 asc_store_l2_cache_mode, int64_t global_stride,
                                 int64_t ub_stride) {
  emulator::core->CopyOut({global, emulator::Address(ub), count, bytes, global_stride, ub_stride});
}

enum event_t : int {};

inline void asc_init() {}
inline int64_t asc_get_ctrl() { return emulator::core->Control(); }
inline void asc_set_ctrl(uint64_t value) { emulator::core->Control() = value; }
inline void asc_sync_notify(pipe_t a, pipe_t b, event_t e) { emulator::core->Notify(a, b, e); }
inline void asc_sync_wait(pipe_t a, pipe_t b, event_t e) { emulator::core->Wait(a, b, e); }
inline void asc_sync_pipe(pipe_t pipe) { emulator::core->Drain(pipe); }
inline void asc_mem_bar(MEM_TYPE type) { emulator::core->VectorBarrier(type); }

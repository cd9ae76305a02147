// Element types, the 256-byte vector registers, and masks.
#pragma once

#include <cstddef>
#include <cstdint>

struct bfloat16_t {
  uint16_t bits;
};
struct half {
  uint16_t bits;
};
struct fp8_e4_t {
  uint8_t bits;
};
using float8_e4m3_t = fp8_e4_t;

namespace emulator {

constexpr int kRegisterBytes = 256;

template <typename T>
struct Register {
  static constexpr int kLanes = kRegisterBytes / sizeof(T);
  T lane[kLanes];
  // A load that this value had to wait for, or zero. It is traced through the left operands of
  // binary operations only, so the race check can be too strict but not too lax.
  uint32_t load = 0;
};

// One bit for each byte of a register. A lane is governed by the bit of its first byte.
struct Mask {
  bool bit[kRegisterBytes];

  template <typename T>
  bool Covers(int lane) const {
    return bit[lane * sizeof(T)];
  }

  static Mask FirstLanes(int lane_bytes, uint32_t lanes) {
    Mask mask{};
    for (uint32_t i = 0; i < lanes && i * lane_bytes < kRegisterBytes; ++i) {
      mask.bit[i * lane_bytes] = true;
    }
    return mask;
  }
};

// Sets each lane under the mask to value(lane), and the others to zero.
template <typename T, typename Value>
void SetLanes(Register<T>& result, const Mask& mask, Value value) {
  for (int i = 0; i < result.kLanes; ++i) result.lane[i] = mask.Covers<T>(i) ? T(value(i)) : T{};
  result.load = 0;
}

}  // namespace emulator

using vector_bool = emulator::Mask;
using vector_f32 = emulator::Register<float>;
using vector_bf16 = emulator::Register<bfloat16_t>;
using vector_f16 = emulator::Register<half>;
using vector_f8e4m3 = emulator::Register<fp8_e4_t>;
using vector_u8 = emulator::Register<uint8_t>;
using vector_u16 = emulator::Register<uint16_t>;
using vector_u32 = emulator::Register<uint32_t>;
using vector_s32 = emulator::Register<int32_t>;
using vector_uint16_t = vector_u16;
using vector_uint32_t = vector_u32;

enum MaskPattern { PAT_VL1 = 1, PAT_VL2 = 2, PAT_VL32 = 32, PAT_ALL = 256 };

inline vector_bool asc_create_mask_b8(MaskPattern n) { return vector_bool::FirstLanes(1, n); }
inline vector_bool asc_create_mask_b16(MaskPattern n) { return vector_bool::FirstLanes(2, n); }
inline vector_bool asc_create_mask_b32(MaskPattern n) { return vector_bool::FirstLanes(4, n); }
inline vector_bool asc_update_mask_b32(uint32_t n) { return vector_bool::FirstLanes(4, n); }

// Options are types, as in CANN: TileLang tests them with `if constexpr`.
template <int kValue>
struct Option {
  constexpr operator int() const { return kValue; }
};
constexpr Option<0> MODE_ZEROING, POS_LOWEST, INC_ORDER, ROUND_R, RS_DISABLE, PART_EVEN, PART_P0;

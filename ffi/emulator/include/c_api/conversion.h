// Conversions between float32 and the narrow types. A narrow value sits in the first bytes of the
// 32-bit lane it came from. Only the non-saturating mode is modelled, because the saturating one
// turns NaN into zero and so must not be used: a kernel that asks for it does not compile.
#pragma once

#include "c_api/movement.h"
#include "c_api/registers.h"

namespace emulator {

inline void Round(float value, bfloat16_t& result) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  result.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// e4m3fn has no infinity: whatever rounds to more than 448 becomes NaN.
inline void Round(float value, fp8_e4_t& result) {
  constexpr int kLeastExponent = -6, kMantissaBits = 3;
  const float magnitude = __builtin_fabsf(value);
  result.bits = __builtin_signbit(value) ? 0x80 : 0;
  if (!(magnitude <= 464.0f)) {
    result.bits |= 0x7f;
    return;
  }
  const int exponent = magnitude < 0x1p-6f ? kLeastExponent : __builtin_ilogbf(magnitude);
  const int steps = __builtin_nearbyintf(__builtin_ldexpf(magnitude, kMantissaBits - exponent));
  result.bits |= ((exponent - kLeastExponent) << kMantissaBits) + steps;
}

}  // namespace emulator

inline void vcvt(vector_f32& result, const vector_bf16& x, const vector_bool& mask,
                 Option<0> /*part*/, Option<0> /*mode*/) {
  emulator::SetLanes(result, mask, [&](int i) {
    return __builtin_bit_cast(float, uint32_t{x.lane[2 * i].bits} << 16);
  });
}

template <typename Narrow>
void vcvt(emulator::Register<Narrow>& result, const vector_f32& x, const vector_bool& mask,
          Option<0> /*rounding*/, Option<0> /*saturation*/, Option<0> /*part*/,
          Option<0> /*mode*/) {
  emulator::core->CheckNarrowing();
  result = {};
  for (int i = 0; i < x.kLanes; ++i) {
    if (mask.Covers<float>(i)) emulator::Round(x.lane[i], result.lane[i * 4 / sizeof(Narrow)]);
  }
}

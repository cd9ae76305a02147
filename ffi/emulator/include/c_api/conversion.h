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

// The exponent and mantissa fields of the value nearest to a magnitude that is in range.
inline int Fields(float magnitude, int least_exponent, int mantissa_bits) {
  const bool subnormal = magnitude < __builtin_ldexpf(1, least_exponent);
  const int exponent = subnormal ? least_exponent : __builtin_ilogbf(magnitude);
  const int steps = __builtin_nearbyintf(__builtin_ldexpf(magnitude, mantissa_bits - exponent));
  return ((exponent - least_exponent) << mantissa_bits) + steps;
}

inline void Round(float value, half& result) {
  const float magnitude = __builtin_fabsf(value);
  result.bits = __builtin_signbit(value) ? 0x8000 : 0;
  result.bits |= value != value ? 0x7e00 : magnitude < 65520 ? Fields(magnitude, -14, 10) : 0x7c00;
}

// e4m3fn has no infinity: whatever rounds to more than 448 becomes NaN.
inline void Round(float value, fp8_e4_t& result) {
  const float magnitude = __builtin_fabsf(value);
  result.bits = __builtin_signbit(value) ? 0x80 : 0;
  result.bits |= magnitude <= 464 ? Fields(magnitude, -6, 3) : 0x7f;
}

inline float Widen(bfloat16_t value) {
  return __builtin_bit_cast(float, uint32_t{value.bits} << 16);
}

inline float Widen(half value) {
  const int exponent = value.bits >> 10 & 31, mantissa = value.bits & 1023;
  float magnitude = mantissa * 0x1p-24f;
  if (exponent > 0) magnitude = __builtin_ldexpf(1024 + mantissa, exponent - 25);
  if (exponent == 31) magnitude = mantissa ? __builtin_nanf("") : __builtin_inff();
  return value.bits >> 15 ? -magnitude : magnitude;
}

}  // namespace emulator

template <typename Narrow>
void vcvt(vector_f32& result, const emulator::Register<Narrow>& x, const vector_bool& mask,
          Option<0> /*part*/, Option<0> /*mode*/) {
  emulator::SetLanes(result, mask, [&](int i) { return emulator::Widen(x.lane[2 * i]); });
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

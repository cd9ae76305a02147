// Arithmetic, comparisons and reductions on registers. Lanes outside the mask become zero.
#pragma once

#include "c_api/registers.h"

// Defines asc_<name> on two registers, and asc_<name>_scalar on a register and a scalar.
#define BINARY_OPERATION(name, expression)                                                      \
  template <typename T>                                                                         \
  void asc_##name(emulator::Register<T>& result, emulator::Register<T> left,                    \
                  emulator::Register<T> right, const vector_bool& mask) {                       \
    emulator::SetLanes(result, mask, [&](int i) {                                               \
      const T a = left.lane[i], b = right.lane[i];                                              \
      return expression;                                                                        \
    });                                                                                         \
    result.load = left.load;                                                                    \
  }                                                                                             \
  template <typename T, typename Scalar>                                                        \
  void asc_##name##_scalar(emulator::Register<T>& result, emulator::Register<T> left,           \
                           Scalar right, const vector_bool& mask) {                             \
    emulator::SetLanes(result, mask, [&](int i) {                                               \
      const T a = left.lane[i], b = right;                                                      \
      return expression;                                                                        \
    });                                                                                         \
    result.load = left.load;                                                                    \
  }

BINARY_OPERATION(add, a + b)
BINARY_OPERATION(sub, a - b)
BINARY_OPERATION(mul, a * b)
BINARY_OPERATION(div, a / b)
BINARY_OPERATION(max, a > b ? a : b)
BINARY_OPERATION(min, a < b ? a : b)
BINARY_OPERATION(or, a | b)
BINARY_OPERATION(shiftleft, a << b)
BINARY_OPERATION(shiftright, a >> b)
#undef BINARY_OPERATION

#define COMPARISON(name, op)                                                                    \
  template <typename T>                                                                         \
  void asc_##name(vector_bool& result, const emulator::Register<T>& left,                       \
                  const emulator::Register<T>& right, vector_bool mask) {                       \
    result = {};                                                                                \
    for (int i = 0; i < left.kLanes; ++i) {                                                     \
      result.bit[i * sizeof(T)] = mask.Covers<T>(i) && left.lane[i] op right.lane[i];           \
    }                                                                                           \
  }                                                                                             \
  template <typename T, typename Scalar>                                                        \
  void asc_##name##_scalar(vector_bool& result, const emulator::Register<T>& left,              \
                           Scalar scalar, vector_bool mask) {                                   \
    emulator::Register<T> right;                                                                \
    emulator::SetLanes(right, mask, [&](int) { return scalar; });                               \
    asc_##name(result, left, right, mask);                                                      \
  }

COMPARISON(eq, ==)
COMPARISON(lt, <)
COMPARISON(ge, >=)
#undef COMPARISON

inline void asc_or(vector_bool& result, vector_bool a, vector_bool b, vector_bool mask) {
  for (int i = 0; i < emulator::kRegisterBytes; ++i) {
    result.bit[i] = mask.bit[i] && (a.bit[i] || b.bit[i]);
  }
}

inline void asc_not(vector_bool& result, vector_bool a, vector_bool mask) {
  for (int i = 0; i < emulator::kRegisterBytes; ++i) result.bit[i] = mask.bit[i] && !a.bit[i];
}

inline void asc_abs(vector_f32& result, vector_f32 x, const vector_bool& mask) {
  emulator::SetLanes(result, mask, [&](int i) { return __builtin_fabsf(x.lane[i]); });
}

inline void asc_sqrt(vector_f32& result, vector_f32 x, const vector_bool& mask) {
  emulator::SetLanes(result, mask, [&](int i) { return __builtin_sqrtf(x.lane[i]); });
}

// Fused: sum += a * b with one rounding.
inline void vmula(vector_f32& sum, vector_f32 a, vector_f32 b, const vector_bool& mask, int) {
  emulator::SetLanes(sum, mask,
                     [&](int i) { return __builtin_fmaf(a.lane[i], b.lane[i], sum.lane[i]); });
}

template <typename T>
void asc_select(emulator::Register<T>& result, emulator::Register<T> chosen,
                emulator::Register<T> otherwise, const vector_bool& mask) {
  for (int i = 0; i < result.kLanes; ++i) {
    result.lane[i] = (mask.Covers<T>(i) ? chosen : otherwise).lane[i];
  }
  result.load = 0;
}

template <typename T, typename Scalar>
void asc_duplicate_scalar(emulator::Register<T>& result, Scalar value, const vector_bool& mask) {
  emulator::SetLanes(result, mask, [&](int) { return value; });
}

// Adds neighbours pairwise, as a tree, and leaves the sum in lane 0.
inline void asc_reduce_sum(vector_f32& result, vector_f32 x, const vector_bool& mask) {
  emulator::SetLanes(x, mask, [&](int i) { return x.lane[i]; });
  for (int sums = x.kLanes / 2; sums > 0; sums /= 2) {
    for (int i = 0; i < sums; ++i) x.lane[i] = x.lane[2 * i] + x.lane[2 * i + 1];
  }
  result = {{x.lane[0]}};
}

// Leaves the maximum in lane 0 and its index in lane 1.
inline void asc_reduce_max(vector_u32& result, vector_u32 x, const vector_bool& mask) {
  result = {};
  for (uint32_t i = 0; i < x.kLanes; ++i) {
    if (mask.Covers<uint32_t>(i) && x.lane[i] > result.lane[0]) result = {{x.lane[i], i}};
  }
}

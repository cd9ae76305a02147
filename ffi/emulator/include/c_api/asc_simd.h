// The subset of CANN's C API for the Ascend 950 that jaxnorm's kernels reach, for a host compiler.
// The behaviour follows CANN's API reference. It has not been compared with a device.
#pragma once

#define __NPU_ARCH__ 3510
#define __global__
#define __vector__
#define __simd_vf__
#define __simd_callee__
#define __gm__
#define __ubuf__

#include "c_api/arithmetic.h"
#include "c_api/conversion.h"
#include "c_api/movement.h"
#include "c_api/registers.h"
#include "c_api/unmodelled.h"

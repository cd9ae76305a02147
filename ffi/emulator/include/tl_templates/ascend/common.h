// Takes the place of TileLang's header of this name, which pulls in all of CANN. TileLang's own
// simd_inst.h is not replaced: it is compiled as shipped, on top of the emulated C API.
#pragma once

#include "c_api/asc_simd.h"

inline int32_t min(int32_t a, int32_t b) { return a < b ? a : b; }
inline int32_t max(int32_t a, int32_t b) { return a < b ? b : a; }
inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t max(int64_t a, int64_t b) { return a < b ? b : a; }

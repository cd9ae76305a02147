// Names that TileLang's simd_inst.h mentions and jaxnorm's kernels do not use. They are declared
// and never defined, so a kernel that starts to use one fails to build.
#pragma once

#include "c_api/registers.h"

struct fp8_e5_t;
struct float8_e5m2_t;
struct float8_e8m0_t;
struct float4_e2m1x2_t;
struct float4_e1m2x2_t;

struct vector_f8e5m2;
struct vector_f8e8m0;
struct vector_f4e2m1x2;
struct vector_f4e1m2x2;
struct vector_s8;
struct vector_s16 {};
struct vector_s64;
struct vector_u64;

extern const int HIGHER, Bin_N0;

vector_bool asc_update_mask_b8(uint32_t);
vector_bool asc_update_mask_b16(uint32_t);

void asc_and(...), asc_xor(...), asc_select(...), vmadd(...);
void asc_loadalign(...), asc_loadalign_upsample(...), asc_loadalign_downsample(...);
void asc_storealign(...), asc_storealign_pack(...), asc_storealign_intlv(...);
void asc_pack_to_low(...), asc_pack_to_high(...), asc_unpack_lower(...), asc_unpack_upper(...);
void asc_intlv_b8(...), asc_intlv_b16(...), asc_intlv_b32(...);
void asc_deintlv_b8(...), asc_deintlv_b16(...), asc_deintlv_b32(...);
void asc_frequency_histogram_bin0(...), asc_frequency_histogram_bin1(...);
void asc_cumulative_histogram_bin0(...), asc_cumulative_histogram_bin1(...);

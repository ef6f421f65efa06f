"""All in which CUDA C and OpenCL C differ. Halves are held as their bits, since OpenCL need not have the type."""

from dataclasses import dataclass

from einfuse._target.gpu import Dialect


@dataclass(frozen=True)
class Spelling:
    """Templates for `str.format`."""

    prelude: str
    kernel: str
    memory: str
    restrict: str
    shared: str
    barrier: str
    block: str
    thread: str
    single_suffix: str
    vector: str
    zero: str
    vector_load: str
    vector_store: str
    component: str


_CUDA_PRELUDE = r"""
#define INLINE static __device__ __forceinline__
template <class T, int N> struct alignas(sizeof(T) * N) Vector { T at[N]; };
INLINE u32 bits_of_f32(f32 x) { return __float_as_uint(x); }
INLINE f32 f32_of_bits(u32 x) { return __uint_as_float(x); }
INLINE u64 bits_of_f64(f64 x) { return __double_as_longlong(x); }
INLINE f64 f64_of_bits(u64 x) { return __longlong_as_double(x); }
INLINE f32 from_float16(u16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
INLINE u16 to_float16(f32 x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
"""
_OPENCL_PRELUDE = """
#pragma OPENCL FP_CONTRACT OFF
#define INLINE static inline
INLINE u32 bits_of_f32(f32 x) { return as_uint(x); }
INLINE f32 f32_of_bits(u32 x) { return as_float(x); }
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
INLINE u64 bits_of_f64(f64 x) { return as_ulong(x); }
INLINE f64 f64_of_bits(u64 x) { return as_double(x); }
#endif
INLINE f32 from_float16(u16 x) { return vload_half(0, (const half*)&x); }
INLINE u16 to_float16(f32 x) { u16 y; vstore_half_rte(x, 0, (half*)&y); return y; }
"""
# The guard lets the kernels of a model be joined into one program.
_PRELUDE = """#ifndef EINFUSE_PRELUDE
#define EINFUSE_PRELUDE
typedef {signed}char i8; typedef short i16; typedef int i32; typedef long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32; typedef unsigned long u64;
#define f32 float
#define f64 double{own}\
INLINE f32 from_bfloat16(u16 x) {{ return f32_of_bits((u32)x << 16); }}
INLINE u16 to_bfloat16(f32 x) {{
  u32 bits = bits_of_f32(x);
  return (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}}
#endif
"""

SPELLINGS = {
    Dialect.CUDA: Spelling(
        prelude=_PRELUDE.format(signed="signed ", own=_CUDA_PRELUDE),
        kernel='extern "C" __global__ void __launch_bounds__({threads}) {name}',
        memory="",
        restrict="__restrict__",
        shared="__shared__ __align__(16)",
        barrier="__syncthreads();",
        block="blockIdx.x",
        thread="threadIdx.x",
        single_suffix="f",
        vector="Vector<{type}, {width}>",
        zero="{}",
        vector_load="*(const Vector<{type}, {width}>*)({pointer})",
        vector_store="*(Vector<{type}, {width}>*)({pointer}) = {vector};",
        component="{vector}.at[{place}]",
    ),
    Dialect.OPENCL: Spelling(
        prelude=_PRELUDE.format(signed="", own=_OPENCL_PRELUDE),
        kernel="kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void {name}",
        memory="global ",
        restrict="restrict",
        shared="local __attribute__((aligned(16)))",
        barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
        block="get_group_id(0)",
        thread="get_local_id(0)",
        single_suffix="",
        vector="{builtin}{width}",
        zero="0",
        vector_load="vload{width}(0, {pointer})",
        vector_store="vstore{width}({vector}, 0, {pointer});",
        component="{vector}.s{place}",
    ),
}

#pragma once

// Marks what both the CPU and the CUDA kernels call.
#ifdef __CUDACC__
#define EVENMOE_HOST_DEVICE __host__ __device__ __forceinline__
// For short loops that one warp runs once, where every instruction is latency.
#define EVENMOE_ROLLED _Pragma("unroll 1")
#else
#define EVENMOE_HOST_DEVICE inline
#define EVENMOE_ROLLED
#endif

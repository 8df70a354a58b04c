#pragma once

// Marks what both the CPU and the CUDA kernels call.
#ifdef __CUDACC__
#define EVENMOE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define EVENMOE_HOST_DEVICE inline
#endif

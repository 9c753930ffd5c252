// Declares what NVRTC has built in, so that clang-tidy can read the device headers without a CUDA toolkit.
#pragma once
#pragma clang system_header

#define __CUDACC__ 1

#define __align__(bytes) __attribute__((aligned(bytes)))
#define __device__ __attribute__((device))
#define __forceinline__ inline __attribute__((always_inline))
#define __global__ __attribute__((global))
#define __grid_constant__ __attribute__((grid_constant))
#define __host__ __attribute__((host))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define __shared__ __attribute__((shared))

struct uint3 {
  unsigned x, y, z;
};

extern const __device__ uint3 threadIdx, blockIdx, blockDim, gridDim;

__device__ unsigned __ballot_sync(unsigned lanes, int condition);
__device__ int __any_sync(unsigned lanes, int condition);
__device__ unsigned long __cvta_generic_to_shared(const void* pointer);
__device__ unsigned long __cvta_generic_to_local(const void* pointer);
__device__ int __float_as_int(float value);
__device__ float __int_as_float(int bits);
__device__ int __popcll(unsigned long long bits);
__device__ int __syncthreads_or(int condition);
__device__ unsigned __vmaxu2(unsigned a, unsigned b);

template <class T>
__device__ T atomicAdd(T* address, decltype(+T{}) value);
template <class T>
__device__ T atomicMax(T* address, decltype(+T{}) value);
template <class T>
__device__ T atomicExch(T* address, decltype(+T{}) value);
template <class T>
__device__ T atomicOr(T* address, decltype(+T{}) value);

__device__ long long __float2ll_rz(float x);
__device__ float atanf(float), ceilf(float), cosf(float), erff(float), exp2f(float), expf(float),
    expm1f(float), floorf(float), fmodf(float, float), log1pf(float), log2f(float), logf(float),
    powf(float, float), rintf(float), sinf(float), tanhf(float), truncf(float);

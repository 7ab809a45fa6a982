// The real packed kernels and launches, as they are.
#include "../../../kernels/cuda/packed.cuh"

template struct abnkit::cuda::PackedKernels<abnkit::DType::Float32>;
template struct abnkit::cuda::PackedKernels<abnkit::DType::Float16>;
template struct abnkit::cuda::PackedKernels<abnkit::DType::BFloat16>;

#include "packed.cuh"

template struct abnkit::cuda::Kernels<abnkit::DType::Float32>;
template struct abnkit::cuda::PackedKernels<abnkit::DType::Float32>;

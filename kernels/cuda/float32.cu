#include "groups.cuh"

template struct abnkit::cuda::Kernels<abnkit::DType::Float32>;
template struct abnkit::cuda::PackedKernels<abnkit::DType::Float32>;
template struct abnkit::cuda::GroupKernels<abnkit::DType::Float32>;

#include "groups.cuh"

template struct abnkit::cuda::Kernels<abnkit::DType::Float64>;
template struct abnkit::cuda::GroupKernels<abnkit::DType::Float64>;

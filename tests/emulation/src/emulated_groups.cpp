// The real group norm kernels and launches, as they are.
#include "../../../kernels/cuda/groups.cuh"

template struct abnkit::cuda::GroupKernels<abnkit::DType::Float64>;
template struct abnkit::cuda::GroupKernels<abnkit::DType::Float32>;
template struct abnkit::cuda::GroupKernels<abnkit::DType::Float16>;
template struct abnkit::cuda::GroupKernels<abnkit::DType::BFloat16>;

#include "groups.cuh"

template struct abnkit::cuda::Kernels<abnkit::DType::Float16>;
template struct abnkit::cuda::PackedKernels<abnkit::DType::Float16>;
template struct abnkit::cuda::GroupKernels<abnkit::DType::Float16>;

#include "groups.cuh"

template struct abnkit::cuda::Kernels<abnkit::DType::BFloat16>;
template struct abnkit::cuda::PackedKernels<abnkit::DType::BFloat16>;
template struct abnkit::cuda::GroupKernels<abnkit::DType::BFloat16>;

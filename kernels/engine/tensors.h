// What the engine needs to know of a tensor, and how it runs ops of its own.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/variable.h>

#include "python.h"

namespace abnkit::engine {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::Stack;
using c10::Storage;
using c10::StorageImpl;
using MaybeTensor = std::optional<Tensor>;

// This key lies above autocast and autograd, and PyTorch itself does not use it.
constexpr DispatchKey kKey = DispatchKey::DeferredInit;

// The engine's own ops run under this guard. Of all that is switched on, only a dispatch mode, such
// as the memory profiler's, sees them.
class Unseen {
 public:
  Unseen() { at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED); }
  ~Unseen() { at::impl::PythonTorchFunctionTLS::set_disabled_state(functions_); }

 private:
  static constexpr c10::DispatchKeySet kAbovePython =
      c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
      c10::DispatchKeySet{kKey,
                          DispatchKey::Tracer,
                          DispatchKey::FuncTorchDynamicLayerFrontMode,
                          DispatchKey::FuncTorchDynamicLayerBackMode,
                          DispatchKey::VmapMode,
                          DispatchKey::FuncTorchVmapMode};
  const c10::impl::ExcludeDispatchKeyGuard keys_{kAbovePython};
  const at::NoGradGuard no_grad_;
  const at::impl::TorchFunctionDisabledState functions_ =
      at::impl::PythonTorchFunctionTLS::get_disabled_state();
};

template <class... Arguments>
Stack call(const c10::OperatorHandle& op, Arguments&&... arguments) {
  Stack stack;
  stack.reserve(sizeof...(arguments));
  (stack.emplace_back(std::forward<Arguments>(arguments)), ...);
  op.callBoxed(stack);
  return stack;
}

inline c10::OperatorHandle find_op(const std::string& name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload);
}

inline IValue or_none(const Tensor& tensor) { return tensor.defined() ? IValue(tensor) : IValue(); }
inline Tensor or_undefined(const IValue& item) {
  return item.isTensor() ? item.toTensor() : Tensor();
}

// Whether its dtype, sizes and strides say all that there is to say about its bytes. That is not so
// for a sparse, nested, conjugate or wrapper tensor.
inline bool is_plain(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kPlain =
      c10::autocast_dispatch_keyset |
      c10::DispatchKeySet{DispatchKey::Dense, DispatchKey::AutogradFunctionality,
                          DispatchKey::ADInplaceOrView, kKey};
  return tensor.defined() && tensor.has_storage() &&
         (tensor.key_set() - kPlain).highestFunctionalityKey() == DispatchKey::Undefined;
}

// Whether it is a Python number that was passed where an op takes a tensor.
inline bool is_number(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

inline bool is_dual(const Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
}

inline bool has_dispatch_modes() { return c10::impl::TorchDispatchModeTLS::any_modes_set(); }

// Returns the class of the parameter that this tensor is or views, or null.
inline PyTypeObject* parameter_type(const Tensor& tensor) {
  const auto* base = (tensor.is_view() ? tensor._base() : tensor).unsafeGetTensorImpl();
  PyObject* object = base->pyobj_slot()->load_pyobj();
  auto* parameter = reinterpret_cast<PyTypeObject*>(parameter_class.ptr());
  return object && PyObject_TypeCheck(object, parameter) ? Py_TYPE(object) : nullptr;
}

// A view of a parameter counts too, since that is what FSDP gives a module.
inline bool is_parameter(const Tensor& tensor) { return parameter_type(tensor) != nullptr; }

inline StorageImpl* storage_of(const Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

// Counts those who can reach a storage. Its Python object counts only while Python code holds that.
inline size_t count_owners(const c10::weak_intrusive_ptr<StorageImpl>& storage) {
  const size_t count = storage.use_count();
  if (count < 2) return count;
  PyObject* object = storage._unsafe_get_target()->pyobj_slot()->load_pyobj();
  return count - (object && Py_REFCNT(object) == 1);
}

inline std::optional<c10::Stream> current_stream(c10::Device device) {
  if (device.is_cpu() || device.is_meta()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Where a tensor lies in its storage.
struct View {
  c10::DimVector sizes, strides;
  int64_t offset = 0;
  at::ScalarType dtype = at::kByte;

  static View of(const Tensor& tensor) {
    return {c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides()),
            tensor.storage_offset(), tensor.scalar_type()};
  }

  static View flat(size_t bytes, at::ScalarType dtype, int64_t offset = 0) {
    return {{int64_t(bytes / c10::elementSize(dtype))}, {1}, offset, dtype};
  }

  bool operator==(const View&) const = default;

  // The bytes from its first element to its last.
  size_t span() const {
    int64_t last = 0;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] == 0) return 0;
      last += (sizes[dim] - 1) * strides[dim];
    }
    return (last + 1) * c10::elementSize(dtype);
  }

  // The tensor has no history, and a version counter of its own.
  Tensor on(Storage storage) const {
    const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
    Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                             c10::scalarTypeToTypeMeta(dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    return tensor;
  }
};

inline Storage copy_of(const Storage& storage) {
  const Unseen unseen;
  return View::flat(storage.nbytes(), at::kByte).on(storage).clone().storage();
}

// Notices a write that autograd counts. Saved-tensor hooks turn off autograd's own check.
class VersionCheck {
 public:
  VersionCheck() = default;
  explicit VersionCheck(const Tensor& tensor)
      : counter_(tensor.unsafeGetTensorImpl()->version_counter()), version_(now()) {}
  bool is_modified() const { return now() != version_; }

 private:
  uint32_t now() const { return counter_.enabled() ? counter_.current_version() : 0; }
  mutable c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  uint32_t version_ = 0;
};

template <class Visit>
void for_each_tensor(c10::ArrayRef<IValue> items, const Visit& visit) {
  for (const IValue& item : items) {
    if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
    if (item.isList()) for_each_tensor(item.toListRef(), visit);
  }
}

}  // namespace abnkit::engine

// A barrier tells the engine that some code is about to take a mutable pointer to a storage. That
// is how it learns of writes through `.data`, NumPy, DLPack, an extension or another thread.
#pragma once

#include <c10/core/impl/COWDeleter.h>
#include <torch/version.h>

#include "tensors.h"

#define ABN_HAS_MATERIALIZER (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 13)

namespace abnkit::engine {

// Defined in writes.h. It lowers the storage's barrier.
inline void on_raw_access(StorageImpl* storage);

#if ABN_HAS_MATERIALIZER

constexpr bool kGuardsParameters = true;

class Barrier {
 public:
  bool is_up() const { return is_up_; }

  // Fails if the storage has a materializer already, as a copy-on-write one has.
  bool raise(StorageImpl* storage) {
    if (is_up_ || storage->has_materializer()) return is_up_;
    storage->set_materializer(on_raw_access);
    return is_up_ = true;
  }

  // `storage` is null if it has been freed.
  void lower(StorageImpl* storage) {
    if (std::exchange(is_up_, false) && storage) storage->clear_materializer();
  }

 private:
  bool is_up_ = false;
};

#else

// Before torch 2.13 there is only copy-on-write. A storage that is marked as shared asks its
// allocator for a copy at the first mutable access, and this allocator answers with the original.
// Sharding tools resize parameters, which copy-on-write does not expect, so those are not marked.
constexpr bool kGuardsParameters = false;

class Barrier {
 public:
  bool is_up() const { return wire_ != nullptr; }

  bool raise(StorageImpl* storage) {
    if (wire_ || is_marked(storage)) return is_up();
    // The context holds no memory, and this reference keeps it shared for good.
    static auto* const shared = new c10::impl::cow::COWDeleterContext({nullptr, [](void*) {}});
    wire_ = std::make_shared<Tripwire>(storage);
    shared->increment_refcount();
    storage->set_data_ptr_noswap(
        {wire_->memory.get(), shared, c10::impl::cow::cow_deleter, wire_->memory.device()});
    storage->set_allocator(wire_.get());
    return true;
  }

  void lower(StorageImpl* storage) {
    if (const auto wire = std::exchange(wire_, nullptr); wire && storage) wire->restore();
  }

 private:
  static bool is_marked(StorageImpl* storage) {
    return storage->data_ptr().get_deleter() == c10::impl::cow::cow_deleter;
  }

  struct Tripwire final : c10::Allocator, std::enable_shared_from_this<Tripwire> {
    explicit Tripwire(StorageImpl* storage)
        : storage(storage),
          allocator(storage->allocator()),
          memory(std::move(storage->_mutable_data_ptr_no_checks())) {}

    void restore() {
      storage->set_allocator(allocator);
      if (!is_marked(storage)) return;  // it has been resized to nothing
      storage->_mutable_data_ptr_no_checks().release_context();
      storage->set_data_ptr_noswap(std::move(memory));
    }

    at::DataPtr allocate(size_t bytes) override {
      thread_local std::shared_ptr<Tripwire> firing;  // the caller goes on to call `copy_data`
      const auto self = shared_from_this();
      const bool is_copy = is_marked(storage) && bytes == storage->nbytes();
      on_raw_access(storage);
      firing = self;
      if (!is_copy) return allocator->allocate(bytes);
      return std::move(storage->_mutable_data_ptr_no_checks());
    }

    void copy_data(void*, const void*, size_t) const override {}

    StorageImpl* storage;
    c10::Allocator* allocator;
    at::DataPtr memory;
  };

  std::shared_ptr<Tripwire> wire_;
};

#endif

}  // namespace abnkit::engine

// What the engine does before a storage is written, so that backward gives stock's gradients.
#pragma once

#include "stage.h"

namespace abnkit::engine {

// Gives autograd's readers the storage itself, which is what they hold in stock PyTorch.
inline void release_readers(Value& value, const Storage& storage, bool is_written) {
  for (const auto& found : std::exchange(value.readers, {})) {
    const auto saved = found.lock();
    // One with no value is a fused activation's. It has no need of the output until that changes.
    if (!saved || !(saved->ref.value || is_written)) continue;
    saved->tensor = saved->ref.view.on(storage);
    if (saved->ref.value) saved->forget_value();
  }
}

// Parts a value from its storage. A recipe that reads it still gets what it was, from its own
// recipe or else from a copy. The caller must hand over its reference. Returns whether it copied.
inline bool retire(ValuePtr value, const std::string& writer, bool is_raw_access) {
  const Storage storage = value->at_home();
  value->barrier.lower(storage.unsafeGetStorageImpl());
  finish(value, writer, is_raw_access);
  for (const auto& dependent : std::exchange(value->dependents, {})) {
    finish(dependent.lock(), "a write to its input or residual");
  }
  release_readers(*value, storage, true);
  const auto tape = value->tape.lock();
  if (tape && tape->is_open) std::erase(tape->shared, value);
  if (value->holds_home()) value->held = {};
  value->leave_home();
  if (value->recipe) {
    value->drop();
    if (tape && tape->is_open && tape->has_traced(*value)) {
      tape->recorder->trace->overwritten.push_back(value->index);
    }
    return false;
  }
  if (value.use_count() == 1) return false;
  // If a sharding tool has freed the storage, reading the value will say so.
  value->held = storage.nbytes() < value->bytes
                    ? Storage(Storage::use_byte_size_t(), 0, at::DataPtr())
                    : copy_of(storage);
  value->handed.reset();
  value->unguarded = {};
  return true;
}

// From now on the storage may be written at any time, so whatever reads it takes a copy.
inline void mark_exposed(Tape& tape, const Storage& storage, bool is_borrowed) {
  auto value = std::make_shared<Value>(View::flat(storage.nbytes(), at::kByte), storage.nbytes());
  value->move_into(storage);
  value->is_exposed = true;
  value->is_borrowed = is_borrowed;
  value->tape = tape.weak_from_this();
  tape.shared.push_back(std::move(value));
}

inline void expose(ValuePtr value, const std::string& reader) {
  if (!value || value->is_exposed) return;
  const Storage storage = value->at_home();
  const auto tape = value->tape.lock();
  const bool is_borrowed = value->is_borrowed;
  retire(std::move(value), reader, true);
  if (tape && tape->is_open) mark_exposed(*tape, storage, is_borrowed);
}

inline void on_raw_access(StorageImpl* storage) {
  const Lock lock;
  expose(find_value(storage), "code that takes a pointer to it");
}

}  // namespace abnkit::engine

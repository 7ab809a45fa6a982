// The packed forms on a CPU. Octets follow the order in memory and take no notice of channels. So a
// task goes through its values a chunk at a time: the arithmetic goes by runs, over which the
// channel stays the same (planar) or counts up (interleaved), and the coding goes by octets.
#include <utility>
#include <vector>

#include "backend.h"
#include "bytes.h"
#include "channel_array.h"
#include "threads.h"

namespace abnkit::cpu {
namespace {

using V = Floats;
using M = Math<V>;

constexpr int64_t kChunk = 1024;
constexpr float kSideBit = 128;

// Chooses the activation as it runs, so that the passes are not compiled once for each.
struct AnyActivation {
  Activation kind;
  float param;

  ABN_INLINE bool is_leaky() const { return kind <= Activation::LeakyRelu; }

  ABN_INLINE V value(V y) const {
    if (kind == Activation::Relu) return Relu<V>(0).value(y);
    return is_leaky() ? Compare<V>::if_positive(y, y, y * V(param)) : curved_value(*this, y);
  }

  ABN_INLINE V off(V y) const {
    if (kind == Activation::Relu6) return is_off(Relu6<V>(0), y);
    return kind == Activation::Hardswish ? is_off(Hardswish<V>(0), y) : is_off(Relu<V>(0), y);
  }

  // Straight pieces never ask for `y`.
  template <class GetY>
  ABN_INLINE V backward(V off, V grad, const GetY& y) const {
    if (kind == Activation::Relu || kind == Activation::Relu6) return M::select(off, V(0), grad);
    return is_leaky() ? M::select(off, grad * V(param), grad)
                      : curved_backward(*this, off, y(), grad);
  }

  static __attribute__((noinline)) V curved_value(AnyActivation any, V y) {
    return with_activation<V>(any.kind, any.param, [&](const auto& act) { return act.value(y); });
  }

  static __attribute__((noinline)) V curved_backward(AnyActivation any, V off, V y, V grad) {
    return with_activation<V>(any.kind, any.param,
                              [&](const auto& act) { return backward_on_side(act, off, y, grad); });
  }
};

// One vector of a run. A whole one has a constant count, so its checks fold away.
template <class T, bool kWhole>
struct Place {
  int64_t at;
  int left;

  ABN_INLINE int count() const { return kWhole ? kFloats : left; }

  ABN_INLINE V load(const void* tensor) const {
    if (!tensor) return V(0);
    const T* from = static_cast<const T*>(tensor) + at;
    if (kWhole) return load_wide(from);
    return at::vec::convert<float>(at::vec::Vectorized<T>::loadu(from, left));
  }
  ABN_INLINE void store(void* tensor, V value) const {
    if (!tensor) return;
    if (kWhole) return store_narrow(static_cast<T*>(tensor) + at, value);
    at::vec::convert<T>(value).store(static_cast<T*>(tensor) + at, left);
  }
  ABN_INLINE V valid_or_zero(V value) const {
    return kWhole ? value : value & (V::arange(0, 1) < V(left));
  }
};

// A row for each field of the channels' Coefficients, with room for a vector past the end.
class CoefficientRows {
 public:
  template <class Get>
  CoefficientRows(int64_t channels, const Get& get)
      : pitch_(channels + kFloats), rows_(5 * pitch_) {
    for (int64_t c = 0; c < channels; ++c) {
      const Coefficients<float> own = get(c);
      float* to = rows_.data() + c - pitch_;
      for (float field : {own.centre, own.scale, own.shift, own.tilt, own.offset}) {
        *(to += pitch_) = field;
      }
    }
  }

  // Calls visit(place, coefficients, first channel) for each vector of the chunk, and
  // end_run(first channel) after each run.
  template <class T, bool kPlanar, class Visit, class EndRun>
  ABN_INLINE void walk(const Shape shape, const Range chunk, const Visit& visit,
                       const EndRun& end_run) const {
    const float* rows = rows_.data();
    const int64_t pitch = pitch_, length = kPlanar ? shape.inner : shape.channels;
    const auto fields = [=](int64_t c) {
      const auto row = [&](int k) {
        return kPlanar ? V(rows[k * pitch + c]) : V::loadu(rows + k * pitch + c);
      };
      return Coefficients<V>{row(0), row(1), row(2), row(3), row(4), V(0), V(0)};
    };
    int64_t along = chunk.begin % length,
            plane = kPlanar ? chunk.begin / length % shape.channels : 0;
    for (int64_t at = chunk.begin; at < chunk.end; along = 0) {
      const int64_t end = std::min(chunk.end, at + length - along);
      const Coefficients<V> same = fields(plane);
      for (; at + kFloats <= end; at += kFloats, along += kFloats) {
        visit(Place<T, true>{at, 0}, kPlanar ? same : fields(along), along);
      }
      if (at < end)
        visit(Place<T, false>{at, int(end - at)}, kPlanar ? same : fields(along), along);
      at = end;
      end_run(plane);
      if (kPlanar && ++plane == shape.channels) plane = 0;
    }
  }

  template <class T, bool kPlanar, class Visit>
  ABN_INLINE void walk(const Shape& shape, Range chunk, const Visit& visit) const {
    walk<T, kPlanar>(shape, chunk, visit, [](int64_t) {});
  }

 private:
  int64_t pitch_;
  std::vector<float> rows_;
};

// A float for each value of a chunk, with room for a vector past the end.
struct Staged {
  alignas(64) float of[kChunk + 2 * kFloats] = {};

  ABN_INLINE V get(int64_t i) const { return V::loadu(of + i); }
  ABN_INLINE void put(int64_t i, V value) { value.store(of + i); }
  ABN_INLINE void fill_octet(int64_t i, float value) {
    for (int e = 0; e < kOctet; ++e) of[i + e] = value;
  }
};

// Reads either packed form, a chunk at a time.
class Reader {
 public:
  Reader(const Packed& packed, Activation kind)
      : packed_(packed), zero_(zero_code(kind)), has_sides_(has_kink(kind)) {
    for (int byte = 0; byte < 256; ++byte) steps_[byte] = scale_of(byte) / (zero_ - 1);
  }

  ABN_INLINE void open(Range chunk) {
    begin_ = chunk.begin;
    for (int64_t i = 0; i < chunk.size(); i += kOctet) {
      const int64_t octet = (begin_ + i) / kOctet;
      if (packed_.codes) {
        staged_.fill_octet(i, steps_[packed_.scales[octet]]);
      } else {
        for (int e = 0; e < kOctet; ++e) staged_.of[i + e] = packed_.sides[octet] >> e & 1;
      }
    }
  }

  // The normalised input, and a mask of the sides.
  template <class Place>
  ABN_INLINE std::pair<V, V> decode(const Place& place) const {
    const V byte = load_bytes(packed_.codes + place.at, place.count());
    const V off = byte >= V(has_sides_ ? kSideBit : 256), code = byte - (off & V(kSideBit));
    const V step = Compare<V>::if_positive(code, staged_.get(place.at - begin_), V(NAN));
    return {(code - V(zero_)) * step, off};
  }

  template <class Place>
  ABN_INLINE Recovered<V> recover(const Backward& problem, const Place& place,
                                  const Coefficients<V>& channel) const {
    const AnyActivation act{problem.layer.activation, float(problem.layer.param)};
    const V grad = place.load(problem.grad);
    if (!packed_.codes) {
      const V off = staged_.get(place.at - begin_) > V(0);
      return {place.load(problem.saved) - channel.centre,
              act.backward(off, grad, [] { return V(0); })};
    }
    const std::pair<V, V> read = decode(place);
    const auto y = [&] {
      return pre_activation_of_normalised(read.first, place.load(problem.residual), channel);
    };
    return {read.first, act.backward(read.second, grad, y)};
  }

 private:
  const Packed packed_;
  const float zero_;
  const bool has_sides_;
  float steps_[256];
  int64_t begin_ = 0;
  Staged staged_;  // each value's step, or its side
};

// Writes either packed form from a chunk's `values` and `sides`, which is kSideBit or 0.
class Writer {
 public:
  Staged values, sides;

  Writer(const Packed& packed, Activation kind)
      : packed_(packed), zero_(zero_code(kind)), has_sides_(has_kink(kind)) {
    for (int byte = 0; byte < 256; ++byte) steps_in_[byte] = (zero_ - 1) / scale_of(byte);
  }

  ABN_INLINE void write(Range chunk) {
    values.fill_octet(chunk.size(), 0);
    sides.fill_octet(chunk.size(), 0);
    packed_.codes ? write_codes(chunk) : write_sides(chunk);
  }

 private:
  ABN_INLINE void write_sides(Range chunk) const {
    for (int64_t i = 0; i < chunk.size(); i += kOctet) {
      unsigned byte = 0;
      for (int e = 0; e < kOctet; ++e) byte |= unsigned(sides.of[i + e] > 0) << e;
      packed_.sides[(chunk.begin + i) / kOctet] = uint8_t(byte);
    }
  }

  ABN_INLINE void write_codes(Range chunk) {
    uint8_t* const scales = packed_.scales + chunk.begin / kOctet;
    uint8_t* const codes = packed_.codes + chunk.begin;
    const int64_t size = chunk.size(), octets = (size + kOctet - 1) / kOctet;
    const auto fits = [](V value) { return value.abs() <= V(kLargestScale); };
    for (int64_t i = 0; i < octets * kOctet; i += kFloats) {
      factors_.put(i, values.get(i).abs() & fits(values.get(i)));
    }
    for (int64_t octet = 0; octet < octets; ++octet) {
      int32_t largest = 0;  // as integers, which the compiler may take in any order
      for (int e = 0; e < kOctet; ++e) {
        largest = std::max(largest, int32_t(bits_of(factors_.of[octet * kOctet + e])));
      }
      const int byte = scale_byte(float_from(largest));
      scales[octet] = uint8_t(byte);
      factors_.fill_octet(octet * kOctet, steps_in_[byte]);
    }
    const V half_up(zero_ + 0.5f), side_mask = V(has_sides_) > V(0);
    const auto bytes = [&](int64_t i) {
      const V value = values.get(i);
      return (M::fma(value, factors_.get(i), half_up) & fits(value)) + (sides.get(i) & side_mask);
    };
    int64_t i = 0;
    for (; i + kFloats <= size; i += kFloats) store_bytes(codes + i, bytes(i), kFloats);
    if (i < size) store_bytes(codes + i, bytes(i), int(size - i));
  }

  const Packed packed_;
  const float zero_;
  const bool has_sides_;
  float steps_in_[256];
  Staged factors_;
};

// The passes over one task's values. `problem` is a copy, so the compiler knows that no store of a
// byte changes it.
template <class T, bool kPlanar>
struct Passes {
  template <class Visit>
  static ABN_INLINE void for_each_chunk(Range values, const Visit& visit) {
    for (int64_t at = values.begin; at < values.end; at += kChunk) {
      visit(Range{at, std::min(at + kChunk, values.end)});
    }
  }

  __attribute__((flatten)) static void pack(const Forward problem, const CoefficientRows& rows,
                                            Range values) {
    const AnyActivation act{problem.layer.activation, float(problem.layer.param)};
    Writer writer(problem.packed, act.kind);
    for_each_chunk(values, [&](Range chunk) {
      const auto visit = [&](const auto& place, const Coefficients<V>& channel, int64_t) {
        const V x = place.load(problem.x);
        const V y = pre_activation(x, place.load(problem.residual), channel);
        place.store(problem.out, act.value(y));
        writer.values.put(place.at - chunk.begin, normalised(x, channel));
        writer.sides.put(place.at - chunk.begin, act.off(y) & V(kSideBit));
      };
      rows.walk<T, kPlanar>(problem.layer.shape, chunk, visit);
      writer.write(chunk);
    });
  }

  __attribute__((flatten)) static void unpack(const Forward problem, const CoefficientRows& rows,
                                              Range values) {
    const AnyActivation act{problem.layer.activation, float(problem.layer.param)};
    Reader reader(problem.packed, act.kind);
    const auto visit = [&](const auto& place, const Coefficients<V>& channel, int64_t) {
      const V value = reader.decode(place).first, residual = place.load(problem.residual);
      place.store(problem.out, act.value(pre_activation_of_normalised(value, residual, channel)));
    };
    for_each_chunk(values, [&](Range chunk) {
      reader.open(chunk);
      rows.walk<T, kPlanar>(problem.layer.shape, chunk, visit);
    });
  }

  // `totals` is (2, channels). A float32 lane adds about 128 terms before its sum moves there.
  __attribute__((flatten)) static void sum(const Backward problem, const CoefficientRows& rows,
                                           Range values, double* totals) {
    const Shape shape = problem.layer.shape;
    const int64_t pitch = shape.channels + kFloats;
    Reader reader(problem.packed, problem.layer.activation);
    std::vector<float> by_column(kPlanar ? 0 : 2 * pitch);
    float* const columns = by_column.data();
    V in_run[2] = {V(0), V(0)};
    const auto visit = [&](const auto& place, const Coefficients<V>& channel, int64_t c) {
      const Recovered<V> element = reader.recover(problem, place, channel);
      const auto add = [&](int k, V term) {
        if (kPlanar) {
          in_run[k] = in_run[k] + place.valid_or_zero(term);
        } else {
          (V::loadu(columns + k * pitch + c) + place.valid_or_zero(term))
              .store(columns + k * pitch + c);
        }
      };
      add(0, element.grad_y);
      add(1, element.grad_y * element.centred);
    };
    const auto end_run = [&](int64_t c) {
      if (!kPlanar) return;
      const auto add = [](V a, V b) { return a + b; };
      totals[c] += at::vec::vec_reduce_all<float>(add, std::exchange(in_run[0], V(0)));
      totals[shape.channels + c] +=
          at::vec::vec_reduce_all<float>(add, std::exchange(in_run[1], V(0)));
    };
    const int64_t stretch = 128 * shape.channels / kOctet * kOctet;
    for (int64_t at = values.begin; at < values.end; at += kPlanar ? values.size() : stretch) {
      const Range part{at, kPlanar ? values.end : std::min(at + stretch, values.end)};
      for_each_chunk(part, [&](Range chunk) {
        reader.open(chunk);
        rows.walk<T, kPlanar>(shape, chunk, visit, end_run);
      });
      for (int64_t c = 0; !kPlanar && c < shape.channels; ++c) {
        totals[c] += std::exchange(columns[c], 0);
        totals[shape.channels + c] += std::exchange(columns[pitch + c], 0);
      }
    }
  }

  __attribute__((flatten)) static void apply(const Backward problem, const CoefficientRows& rows,
                                             Range values) {
    Reader reader(problem.packed, problem.layer.activation);
    const auto visit = [&](const auto& place, const Coefficients<V>& channel, int64_t) {
      const Recovered<V> element = reader.recover(problem, place, channel);
      place.store(problem.grad_x, input_gradient(element, channel, problem.layer.training));
      place.store(problem.grad_residual, element.grad_y);
    };
    for_each_chunk(values, [&](Range chunk) {
      reader.open(chunk);
      rows.walk<T, kPlanar>(problem.layer.shape, chunk, visit);
    });
  }
};

// Calls work(task, values), with whole octets for each task.
template <class Work>
void share_octets(const Shape& shape, int64_t tasks, const Work& work) {
  run_tasks(tasks, [&](int64_t task) {
    const Range octets = share_of((shape.numel() + kOctet - 1) / kOctet, task, tasks);
    work(task, Range{octets.begin * kOctet, std::min(octets.end * kOctet, shape.numel())});
  });
}

template <class T, bool kPlanar>
void run(const Forward& problem) {
  const Shape& shape = problem.layer.shape;
  if (!problem.rebuilds) {
    Forward statistics = problem;
    statistics.out = nullptr;
    Kernels<T>::forward(statistics, {});
  }
  const CoefficientRows rows(shape.channels, [&](int64_t c) {
    const Channel channel = channel_at(problem, c);
    return problem.x ? packing_coefficients(channel)
                     : recovery_coefficients<float>(channel, kNormalised);
  });
  const auto pass = problem.x ? Passes<T, kPlanar>::pack : Passes<T, kPlanar>::unpack;
  share_octets(shape, tasks_for(shape.numel()),
               [&](int64_t, Range values) { pass(problem, rows, values); });
}

template <class T, bool kPlanar>
void run(const Backward& problem) {
  const Shape& shape = problem.layer.shape;
  const int64_t channels = shape.channels, tasks = tasks_for(shape.numel());
  const int32_t slot = slot_of(problem, 0);
  std::vector<GradientSums> own(channels, {1, 0, 0});
  if (needs_sums(problem)) {
    const CoefficientRows rows(channels, [&](int64_t c) {
      return recovery_coefficients<float>(channel_at(problem, c), slot);
    });
    std::vector<double> totals(tasks * 2 * channels);
    share_octets(shape, tasks, [&](int64_t task, Range values) {
      Passes<T, kPlanar>::sum(problem, rows, values, totals.data() + task * 2 * channels);
    });
    for (int64_t start = 2 * channels; start < tasks * 2 * channels; start += 2 * channels) {
      for (int64_t i = 0; i < 2 * channels; ++i) totals[i] += totals[start + i];
    }
    for (int64_t c = 0; c < channels; ++c) {
      own[c] = settle_gradients<Arrays, float>(problem, c, totals[c], totals[channels + c]);
    }
  }
  if (!needs_apply(problem)) return;
  const CoefficientRows rows(channels, [&](int64_t c) {
    const GradientSums sums = problem.sums ? load_sums(problem.sums, channels, c) : own[c];
    return gradient_coefficients<float>(channel_at(problem, c), slot, sums);
  });
  share_octets(shape, tasks,
               [&](int64_t, Range values) { Passes<T, kPlanar>::apply(problem, rows, values); });
}

}  // namespace

void run_packed(const Packing& either) {
  const auto run_typed = [](const auto& problem) {
    with_dtype(problem.layer.dtype, [&](auto type) {
      using T = decltype(type);
      if constexpr (!std::is_same_v<T, double>) {
        problem.layer.shape.inner > 1 ? run<T, true>(problem) : run<T, false>(problem);
      }
    });
  };
  std::visit(run_typed, either);
}

}  // namespace abnkit::cpu

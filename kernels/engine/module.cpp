// The engine's interface to Python. docs/architecture.md explains the engine, and
// abnkit/remat/engine.py loads it.
#include <torch/csrc/Exceptions.h>
#include <torch/library.h>

#include "fallback.h"
#include "lifetime.h"

namespace abnkit::engine {
namespace {

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&see>());
}

using Fused = std::optional<std::pair<int64_t, double>>;
using Unlocked = py::call_guard<py::gil_scoped_release>;

Tensor given(const MaybeTensor& tensor) { return tensor.value_or(Tensor()); }

// The hooks run for every saved tensor, so they are plain C functions, and a capsule holds the
// save.
PyObject* pack_for_python(PyObject*, PyObject* tensor) {
  HANDLE_TH_ERRORS
  auto* saved = new std::shared_ptr<Saved>(pack(py::handle(tensor).cast<Tensor>()));
  return PyCapsule_New(saved, nullptr, [](PyObject* capsule) {
    delete static_cast<std::shared_ptr<Saved>*>(PyCapsule_GetPointer(capsule, nullptr));
  });
  END_HANDLE_TH_ERRORS
}

PyObject* unpack_for_python(PyObject*, PyObject* capsule) {
  HANDLE_TH_ERRORS
  Saved& saved = **static_cast<std::shared_ptr<Saved>*>(PyCapsule_GetPointer(capsule, nullptr));
  Tensor tensor;
  {
    std::optional<py::gil_scoped_release> replaying;
    if (saved.ref.value && saved.ref.value->recipe) replaying.emplace();
    tensor = saved.get();
  }
  return py::cast(std::move(tensor)).release().ptr();
  END_HANDLE_TH_ERRORS
}

PyMethodDef hook_methods[]{{"pack", pack_for_python, METH_O, nullptr},
                           {"unpack", unpack_for_python, METH_O, nullptr}};

void bind_norms(py::module_& module) {
  py::class_<Kernels, std::shared_ptr<Kernels>>(module, "Kernels")
      .def(py::init<const std::string&, bool, bool>());
  py::class_<Site, std::shared_ptr<Site>>(module, "Site")
      .def(py::init([](py::object callbacks) { return Site{keep(std::move(callbacks))}; }))
      .def_readwrite("inverts", &Site::inverts)
      .def_property_readonly("outcome", [](const Site& site) -> py::object {
        if (!site.outcome) return py::none();
        const auto& [activation, is_prelu, adds, inverts, reader] = *site.outcome;
        return py::make_tuple(activation, is_prelu, adds, inverts, reader);
      });

  module.def("batch_norm",
             [](std::shared_ptr<Site> site, const Tensor& x, const MaybeTensor& residual,
                const MaybeTensor& weight, const MaybeTensor& bias, const MaybeTensor& mean,
                const MaybeTensor& var, const MaybeTensor& batches, const MaybeTensor& skipped,
                bool training, std::optional<double> momentum, double eps, const Fused& activation,
                const MaybeTensor& moments, py::object exchange) {
               const BatchStatistics statistics{
                   given(mean),    given(var), given(batches), given(skipped),
                   given(moments), training,   momentum,       keep(std::move(exchange))};
               const py::gil_scoped_release unlocked;
               return run_batch_norm({std::move(site), x, given(residual), given(weight),
                                      given(bias), eps, activation},
                                     statistics);
             });
  module.def(
      "group_norm",
      [](std::shared_ptr<Site> site, const Tensor& x, const MaybeTensor& residual,
         const MaybeTensor& weight, const MaybeTensor& bias, int64_t groups, double eps,
         const Fused& activation) {
        return run_group_norm(
            {std::move(site), x, given(residual), given(weight), given(bias), eps, activation},
            groups, std::nullopt);
      },
      Unlocked());
  module.def(
      "declare_output",
      [](std::shared_ptr<Site> site, const Tensor& out, const Tensor& x,
         const MaybeTensor& residual, const Tensor& table, const Fused& activation) {
        const NormCall norm{std::move(site), x, given(residual), {}, {}, 0, activation};
        if (Tape* tape = active_tape()) declare_output(*tape, out, norm, table);
      },
      Unlocked());
}

py::tuple to_tuple(const Indices& indices) {
  return py::cast(std::vector<int64_t>(indices.begin(), indices.end()));
}

void bind_plans(py::module_& module) {
  py::class_<Trace, std::shared_ptr<Trace>>(module, "Trace")
      .def("__eq__", [](const Trace& trace, const Trace& other) { return trace == other; })
      .def("fields", [](const Trace& trace) {
        py::list origins, estimates;
        for (const Origin& o : trace.origins) {
          const py::object sources = o.sources ? py::object(to_tuple(*o.sources)) : py::none();
          origins.append(py::make_tuple(o.op, o.step, o.size, sources, o.overwrites,
                                        to_tuple(o.reads), to_tuple(o.gradients), o.copied));
        }
        for (const Object& estimate : trace.estimates) estimates.append(*estimate);
        return py::make_tuple(origins, estimates, trace.saved, trace.overwritten, trace.escaped,
                              trace.outputs, trace.fixed, trace.untracked, trace.lifetimes);
      });
  py::class_<Readings>(module, "Readings")
      .def_readonly("peak", &Readings::peak)
      .def_property_readonly("has_backward", [](const Readings& r) { return !r.backward.empty(); })
      .def("fields", [](const Readings& r) {
        return py::make_tuple(r.forward, r.first, r.held, r.end, r.loss, r.backward);
      });

  using Phase = std::tuple<int64_t, decltype(Schedule::Phase::replays), Schedule::Indices>;
  py::class_<Schedule, std::shared_ptr<Schedule>>(module, "Schedule")
      .def(py::init(
          [](std::vector<bool> kept, std::vector<bool> replayed, std::vector<Phase> phases) {
            Schedule schedule{std::move(kept), std::move(replayed)};
            for (auto& [step, replays, drops] : phases) {
              schedule.phases.push_back({step, std::move(replays), std::move(drops)});
            }
            return schedule;
          }));
}

void bind_tapes(py::module_& module) {
  using Guides =
      std::vector<std::tuple<std::shared_ptr<Trace>, std::shared_ptr<Schedule>, double, bool>>;
  py::class_<Tape, std::shared_ptr<Tape>>(module, "Tape")
      .def(py::init([](int64_t bits, std::optional<std::pair<py::object, py::object>> outer) {
        auto tape = std::make_shared<Tape>();
        tape->bits = bits;
        if (outer) tape->outer = {keep(outer->first), keep(outer->second)};
        return tape;
      }))
      .def_readwrite("bits", &Tape::bits)
      .def_readwrite("exclusions", &Tape::exclusions)
      .def_readwrite("site", &Tape::site)
      .def_property_readonly("is_planned", [](const Tape& tape) { return bool(tape.recorder); })
      .def_readonly("is_open", &Tape::is_open)
      .def_property_readonly("has_nodes", [](const Tape& tape) { return tape.step() > 0; })
      .def_property_readonly("has_saves",
                             [](const Tape& tape) { return !tape.playback->saves.empty(); })
      .def("missing_gradients",
           [](const Tape& tape) {
             return Lock(), tape.playback->meter->counter->missing_gradients();
           })
      .def("readings",
           [](const Tape& tape) { return Lock(), Readings(tape.playback->meter->readings); })
      .def_property_readonly("device", [](const Tape& tape) { return tape.recorder->device; })
      .def_property_readonly(
          "is_mostly_opaque",
          [](const Tape& tape) { return 2 * tape.recorder->opaque_ops > tape.recorder->ops; })
      .def_property_readonly("trace", [](const Tape& tape) { return tape.recorder->trace; })
      .def("on_stock_batch_norm",
           [](Tape& tape, py::object call) { tape.on_stock_batch_norm = keep(std::move(call)); })
      .def("start_recording",
           [](Tape& tape, c10::Device device, bool may_borrow, bool may_draw, py::object estimate,
              py::object cross_entropy, const Guides& listed, py::object end_forward,
              py::object resume) {
             Recorder recorder{device, may_borrow, may_draw, keep(std::move(estimate)),
                               keep(std::move(cross_entropy))};
             for (const auto& [trace, schedule, growth, is_settled] : listed) {
               recorder.guides.push_back({trace, schedule, growth, is_settled});
             }
             return start_recording(tape, std::move(recorder), keep(std::move(end_forward)),
                                    keep(std::move(resume)));
           })
      .def("begin", &begin)
      .def("leave", &leave)
      .def("call_with_hooks", &call_with_hooks)
      .def(
          "seal",
          [](Tape& tape, std::vector<Tensor> returned) {
            std::erase_if(returned,
                          [](const Tensor& t) { return !is_plain(t) || !t.requires_grad(); });
            seal(tape, returned);
          },
          Unlocked())
      .def("follow", [](Tape& tape, std::shared_ptr<Schedule> schedule, py::object report) {
        Object kept = keep(std::move(report));
        const py::gil_scoped_release unlocked;
        follow(tape, schedule, std::move(kept));
      });

  module.def("is_plain", &is_plain);
  module.def("is_sole_owner", [](const Tensor& tensor) {
    return is_plain(tensor) && tensor.storage().resizable() &&
           count_owners(tensor.storage().getWeakStorageImpl()) == 1;
  });
  module.def("write_if_waiting", [](const Tensor& tensor) {
    if (!tensor.key_set().has(kKey)) return;
    const Lock lock;
    finish(find_value(tensor), "code that takes its storage", true);
  });
  module.def("current_tape", []() -> std::shared_ptr<Tape> {
    const Tape* tape = active_tape(true);
    return tape && tape->owns_hooks() ? tapes.back() : nullptr;
  });
}

}  // namespace
}  // namespace abnkit::engine

PYBIND11_MODULE(abnkit_engine, module) {
  using namespace abnkit::engine;
  pthread_atfork(nullptr, nullptr, stand_aside_in_child);
  at::SavedTensorDefaultHooks::lazy_initialize();
  pack_hook = PyCFunction_New(&hook_methods[0], nullptr);
  unpack_hook = PyCFunction_New(&hook_methods[1], nullptr);
  module.def("configure", [](py::object parameter, py::object kernels) {
    parameter_class = parameter.release();
    kernels_for = kernels.release();
  });
  bind_norms(module);
  bind_plans(module);
  bind_tapes(module);
}

// blockgemm._region: RegionChannel for Python, on the stable ABI. _region.pyi is its contract.
// The links beside this file let a source distribution build without the rest of the repository.
#define Py_LIMITED_API 0x030B0000  // NOLINT(readability-identifier-naming)
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <string>
#include <string_view>

#include "client/cpp/region_channel.h"

namespace blockgemm {
namespace {

using Clock = RegionChannel::Clock;
using State = RegionChannel::State;

constexpr auto kSignalInterval = std::chrono::milliseconds(100);
constexpr double kLongestTimeoutSeconds = 1e9;

struct Region {
  PyObject base;
  RegionChannel* channel;  // Owned. Python allocates this struct and runs no constructor.
  pid_t process;
  bool abandoned;  // The last call may still be running.
};

Region& AsRegion(PyObject* self) { return *reinterpret_cast<Region*>(self); }

template <typename Work>
auto WithoutGil(Work work) {
  PyThreadState* thread = PyEval_SaveThread();
  auto result = work();
  PyEval_RestoreThread(thread);
  return result;
}

PyObject* Raise(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  return nullptr;
}

// False, with an exception set, unless the last call has been answered.
bool Await(Region& region, Clock::time_point deadline) {
  while (true) {
    const State state = WithoutGil(
        [&] { return region.channel->Wait(std::min(deadline, Clock::now() + kSignalInterval)); });
    region.abandoned = state != State::kIdle;
    if (state == State::kIdle) return true;
    if (state == State::kServerGone) {
      Raise(PyExc_ConnectionError, "the server closed the shared-memory region");
    } else if (Clock::now() >= deadline) {
      Raise(PyExc_TimeoutError, "the call's timeout passed");
    } else if (PyErr_CheckSignals() == 0) {
      continue;
    }
    region.channel->Cancel();
    return false;
  }
}

PyObject* Call(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Region& region = AsRegion(self);
  char* request = nullptr;
  Py_ssize_t size = 0;
  if (count != 2) return Raise(PyExc_TypeError, "call takes a request and a timeout");
  if (PyBytes_AsStringAndSize(args[0], &request, &size) != 0) return nullptr;
  if (region.process != getpid()) {
    return Raise(PyExc_ConnectionError, "a shared-memory region does not survive a fork");
  }

  auto deadline = Clock::time_point::max();
  if (args[1] != Py_None) {
    const double seconds = PyFloat_AsDouble(args[1]);
    if (PyErr_Occurred() != nullptr) return nullptr;
    if (!(seconds > 0)) return Raise(PyExc_TimeoutError, "the call's timeout passed");
    deadline = Clock::now() + std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(
                                  std::min(seconds, kLongestTimeoutSeconds)));
  }

  if (region.abandoned && !Await(region, deadline)) return nullptr;
  if (!region.channel->Submit({request, static_cast<size_t>(size)})) {
    return Raise(PyExc_OverflowError, "the request is too long for shared memory");
  }
  if (!Await(region, deadline)) return nullptr;
  const std::string_view reply = region.channel->reply();
  return PyBytes_FromStringAndSize(reply.data(), static_cast<Py_ssize_t>(reply.size()));
}

PyObject* New(PyTypeObject* type, PyObject* args, PyObject* /*keywords*/) {
  const char* socket = nullptr;
  const char* ticket = nullptr;
  Py_ssize_t ticket_size = 0;
  if (PyArg_ParseTuple(args, "sy#", &socket, &ticket, &ticket_size) == 0) return nullptr;
  std::string error;
  auto channel = WithoutGil([&] {
    return RegionChannel::Open(socket, {ticket, static_cast<size_t>(ticket_size)}, error);
  });
  if (channel == nullptr) return Raise(PyExc_ConnectionError, error.c_str());

  PyObject* self = PyType_GenericAlloc(type, 0);
  if (self == nullptr) return nullptr;
  AsRegion(self).channel = channel.release();
  AsRegion(self).process = getpid();
  return self;
}

void Delete(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  delete AsRegion(self).channel;
  PyObject_Free(self);
  Py_DECREF(reinterpret_cast<PyObject*>(type));
}

int GetBuffer(PyObject* self, Py_buffer* view, int flags) {
  const auto data = AsRegion(self).channel->data();
  return PyBuffer_FillInfo(view, self, data.data(), static_cast<Py_ssize_t>(data.size()),
                           /*readonly=*/0, flags);
}

template <typename Function>
void* Untyped(Function* function) {
  return reinterpret_cast<void*>(function);
}

}  // namespace
}  // namespace blockgemm

// NOLINTNEXTLINE(readability-identifier-naming, bugprone-reserved-identifier): Python's choice.
PyMODINIT_FUNC PyInit__region() {
  using blockgemm::Untyped;
  static std::array<PyMethodDef, 2> methods = {
      {{"call", reinterpret_cast<PyCFunction>(Untyped(blockgemm::Call)), METH_FASTCALL}}};
  static std::array<PyType_Slot, 5> slots = {{{Py_tp_new, Untyped(blockgemm::New)},
                                              {Py_tp_dealloc, Untyped(blockgemm::Delete)},
                                              {Py_bf_getbuffer, Untyped(blockgemm::GetBuffer)},
                                              {Py_tp_methods, methods.data()}}};
  static PyType_Spec spec = {"blockgemm._region.Region", sizeof(blockgemm::Region), 0,
                             Py_TPFLAGS_DEFAULT, slots.data()};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "blockgemm._region", nullptr, -1};

  PyObject* module = PyModule_Create(&definition);
  PyObject* type = module == nullptr ? nullptr : PyType_FromSpec(&spec);
  if (type == nullptr || PyModule_AddObjectRef(module, "Region", type) != 0) Py_CLEAR(module);
  Py_XDECREF(type);
  return module;
}

#include "placement.h"

#include <string>
#include <vector>

#include "client/core/spread/placement.h"

namespace blockgemm::python {
namespace {

using core::Placement;

template <typename T, typename Convert>
PyObject* ListOf(const std::vector<T>& items, Convert convert) {
  Owned list(Checked(PyList_New(std::ssize(items))), Py_DecRef);
  for (Py_ssize_t i = 0; i < std::ssize(items); ++i) {
    PyList_SetItem(list.get(), i, Checked(convert(items[i])));
  }
  return list.release();
}

}  // namespace

PyObject* OpenPlacement(PyObject* replicas, PyObject* model, PyObject* timeout) {
  core::Replicas& servers = *Handle<core::Replicas>::Unwrap(replicas);
  const std::string name(TextIn(model));
  const core::Patience patience = PatienceOf(timeout);
  std::shared_ptr<Placement> placement;
  Check(WithoutGil([&] { return Placement::Open(servers, name, patience, placement); }));
  return Handle<Placement>::Wrap(placement);
}

PyObject* Place(PyObject* placement, PyObject* name, PyObject* matrices, PyObject* bytes) {
  const int64_t count = PyLong_AsLongLong(matrices);
  const int64_t size = PyLong_AsLongLong(bytes);
  Checked(PyErr_Occurred() == nullptr);
  const auto pieces =
      Handle<Placement>::Unwrap(placement)->Place(std::string(TextIn(name)), count, size);
  const auto text = [](const std::string& each) { return PyUnicode_FromString(each.c_str()); };
  return ListOf(pieces, [&](const core::Piece& piece) {
    return Py_BuildValue("snnN", piece.name.c_str(), Py_ssize_t{piece.first},
                         Py_ssize_t{piece.count}, ListOf(piece.servers, text));
  });
}

PyObject* Reread(PyObject* placement, PyObject* replicas, PyObject* timeout) {
  Placement& plan = *Handle<Placement>::Unwrap(placement);
  core::Replicas& servers = *Handle<core::Replicas>::Unwrap(replicas);
  const core::Patience patience = PatienceOf(timeout);
  Check(WithoutGil([&] { return plan.Reread(servers, patience); }));
  return Py_NewRef(Py_None);
}

PyObject* ListFor(PyObject* placement, PyObject* address, PyObject* versions,
                  PyObject* keep_others) {
  std::vector<core::ListedWeight> weights;
  PyObject* name = nullptr;
  PyObject* version = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(versions, &position, &name, &version) != 0;) {
    weights.push_back({std::string(TextIn(name)), std::string(TextIn(version))});
  }
  std::vector<core::ListedWeight> list;
  Check(Handle<Placement>::Unwrap(placement)->ListFor(std::string(TextIn(address)), weights,
                                                      keep_others == Py_True, list));
  return ListOf(list, [](const core::ListedWeight& each) {
    return Py_BuildValue("sssO", each.name.c_str(), each.version.c_str(), each.fingerprint.c_str(),
                         each.elsewhere ? Py_True : Py_False);
  });
}

}  // namespace blockgemm::python

// The functions of blockgemm._core that place a model's weights. _core.pyi is their contract.
#pragma once

#include "binding.h"

namespace blockgemm::python {

PyObject* OpenPlacement(PyObject* replicas, PyObject* model, PyObject* timeout);
PyObject* Place(PyObject* placement, PyObject* name, PyObject* matrices, PyObject* bytes);
PyObject* Reread(PyObject* placement, PyObject* replicas, PyObject* timeout);
PyObject* ListFor(PyObject* placement, PyObject* address, PyObject* versions,
                  PyObject* keep_others);

}  // namespace blockgemm::python

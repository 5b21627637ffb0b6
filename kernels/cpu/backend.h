// The back end that every host has.
#pragma once

#include <memory>

#include "kernels/backend.h"

namespace blockgemm::cpu {

// 0 threads is one per core. Results do not depend on the number.
std::unique_ptr<Backend> MakeBackend(int threads);

}  // namespace blockgemm::cpu

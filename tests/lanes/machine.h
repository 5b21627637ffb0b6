// A GPU's threads as fibers on one CPU thread.
//
// A lane runs until it must meet others, and lanes that have met go on before any other. So a warp
// gets as far ahead of the rest of its block as barriers allow, which exposes a missing one.
// Blocks, warps and lanes all run in shuffled order.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <string>

#include "tests/lanes/faults.h"

// Of the lane that is running.
inline dim3 threadIdx;
inline dim3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;

namespace blockgemm::lanes {

// NaN in every floating-point type and as every kind of scale.
inline constexpr uint8_t kPoison = 0xFF;

// What a Handle points to. Takes the arguments as cudaLaunchKernel does.
using Kernel = std::function<void(void** arguments)>;

// Returns what went wrong, or nothing. Takes one caller at a time.
std::string RunGrid(const Kernel& kernel, dim3 grid, int threads, int shared_bytes,
                    void** arguments);

// The rest is for the lanes themselves.

// Poisoned at the start of each block.
uint8_t* SharedMemory();
// Fails the launch once the block is done.
void Complain(const char* message);
// Waits for every thread of the block that has not returned.
void Barrier();

// Waits until all of `width` adjacent lanes, 32 or 64, have come with the same `instruction`, which
// then runs once on everyone's `operands`.
void Meet(int width, void* operands, void (*instruction)(void* const* operands));

// The same for an `Instruction` that holds one lane's operands and results, and has a static Run.
template <int kWidth, typename Instruction>
Instruction Execute(Instruction own) {
  Meet(kWidth, &own, [](void* const* all) {
    Instruction::Run(
        [all](int lane) -> Instruction& { return *static_cast<Instruction*>(all[lane]); });
  });
  return own;
}

}  // namespace blockgemm::lanes

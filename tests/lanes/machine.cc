#include "tests/lanes/machine.h"

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"

namespace blockgemm::lanes {
namespace {

using boost::context::fiber;

// Not a power of two, or the tops of all stacks would compete for the same cache sets.
constexpr size_t kStackBytes = (96 << 10) + 1088;
constexpr int kGuardBytes = 1024;

std::minstd_rand random;

class Block {
 public:
  Block(int threads, int shared_bytes)
      : fibers_(threads), shared_(shared_bytes + kGuardBytes), meetings_(threads / 32 * 2) {}

  std::string Run(const std::function<void()>& body) {
    static boost::context::pooled_fixedsize_stack stacks(kStackBytes);
    std::ranges::fill(shared_, kPoison);
    alive_ = static_cast<int>(fibers_.size());
    for (int thread = 0; thread < alive_; ++thread) {
      fibers_[thread] = fiber(std::allocator_arg, stacks, [&](fiber&& scheduler) {
        scheduler_ = std::move(scheduler);
        body();
        --alive_;
        return std::move(scheduler_);
      });
      at_barrier_.push_back(thread);
    }
    while (alive_ > 0 && std::ssize(at_barrier_) == alive_) {
      runnable_.swap(at_barrier_);
      std::ranges::shuffle(runnable_, random);
      while (!runnable_.empty()) {
        const int thread = runnable_.back();
        runnable_.pop_back();
        threadIdx.x = thread;
        fibers_[thread] = std::move(fibers_[thread]).resume();
      }
    }
    if (alive_ > 0) Complain("some lanes wait for others that never come");
    if (std::count(shared_.end() - kGuardBytes, shared_.end(), kPoison) != kGuardBytes) {
      Complain("wrote past the end of shared memory");
    }
    return complaint_;
  }

  uint8_t* shared() { return shared_.data(); }

  void Complain(const char* message) {
    if (complaint_.empty()) complaint_ = message;
  }

  void Barrier() {
    at_barrier_.push_back(static_cast<int>(threadIdx.x));
    Yield();
  }

  void Meet(int width, void* operands, void (*instruction)(void* const*)) {
    const int lane = static_cast<int>(threadIdx.x) & (width - 1);
    const int first = static_cast<int>(threadIdx.x) - lane;
    Meeting& meeting = meetings_[first / 32 * 2 + width / 64];
    if (meeting.arrived == 0) meeting.instruction = instruction;
    meeting.operands[lane] = operands;
    if (meeting.instruction != instruction) {
      Complain("lanes that must run together are at different instructions");
    } else if (++meeting.arrived == width) {
      instruction(meeting.operands.data());
      meeting.arrived = 0;
      const auto bits = static_cast<int>(random() >> 8);
      const int odd_step = (bits >> 8 & 63) | 1;
      for (int i = 0; i < width; ++i)
        runnable_.push_back(first + ((bits + i * odd_step) & (width - 1)));
    }
    Yield();
  }

 private:
  struct Meeting {
    int arrived = 0;
    void (*instruction)(void* const*) = nullptr;
    std::array<void*, 64> operands{};
  };

  void Yield() { scheduler_ = std::move(scheduler_).resume(); }

  fiber scheduler_;
  std::vector<fiber> fibers_;
  std::vector<uint8_t> shared_;
  std::vector<Meeting> meetings_;  // For each warp, one of each width.
  std::vector<int> runnable_;      // A stack.
  std::vector<int> at_barrier_;
  int alive_ = 0;
  std::string complaint_;
};

Block* running = nullptr;

}  // namespace

std::string RunGrid(const Kernel& kernel, dim3 grid, int threads, int shared_bytes,
                    void** arguments) {
  gridDim = grid;
  blockDim = dim3(threads);
  threadIdx = dim3(0, 0, 0);
  std::vector<unsigned> order(size_t{grid.x} * grid.y * grid.z);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  Block block(threads, shared_bytes);
  running = &block;
  for (const unsigned index : order) {
    blockIdx = dim3(index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y);
    const std::string complaint = block.Run([&] { kernel(arguments); });
    if (complaint.empty()) continue;
    return absl::StrFormat("in block (%d, %d, %d), %s", blockIdx.x, blockIdx.y, blockIdx.z,
                           complaint);
  }
  return "";
}

uint8_t* SharedMemory() { return running->shared(); }

void Complain(const char* message) { running->Complain(message); }

void Barrier() {
  if (injected_fault != Fault::kMissingBarrier) running->Barrier();
}

void Meet(int width, void* operands, void (*instruction)(void* const*)) {
  running->Meet(width, operands, instruction);
}

}  // namespace blockgemm::lanes

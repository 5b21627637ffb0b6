// Swaps values between the two consumer warpgroups that share a tile's results.
#pragma once

#include "kernels/gpu/multiply/experts/slots.cuh"

namespace blockgemm::gpu {

template <typename Config, typename Value>
class Trader {
  static_assert(sizeof(Value) == Config::kWhole.traded_bytes());

 public:
  BLOCKGEMM_DEVICE explicit Trader(uint8_t* shared) : shared_(shared) {}

  // Gives the value of the thread in the same place of the other warpgroup. Both must be among the
  // `threads` that meet at `barrier`. With two buffers in turn, one meeting also tells that the
  // other has read the value before.
  BLOCKGEMM_DEVICE Value Trade(const Value& own, int barrier, int threads) {
    Value* const buffer = reinterpret_cast<Value*>(shared_ + Config::kLayout.exchange) +
                          turn_ * Config::kConsumers * kWarpgroup;
    turn_ ^= 1;
    buffer[threadIdx.x] = own;
    SyncThreads(kWarpgroupBarrier + barrier, threads);
    return buffer[threadIdx.x ^ kWarpgroup];
  }

 private:
  uint8_t* shared_;
  int turn_ = 0;
};

}  // namespace blockgemm::gpu

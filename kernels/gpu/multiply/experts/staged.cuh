// With a short K, storing a swapped tile's outputs would take as long as summing them. So each warp
// leaves its 16 tokens in shared memory, and sends them on while it multiplies the next tile.
#pragma once

#include "kernels/gpu/multiply/experts/slots.cuh"

namespace blockgemm::gpu {

class StagedRows {
 public:
  BLOCKGEMM_DEVICE StagedRows(const ExpertParams& params, uint8_t* shared)
      : params_(params), shared_(shared) {}

  BLOCKGEMM_DEVICE void WaitUntilFree() const {
    WaitUntilStoresAreRead();
    __syncwarp();
  }

  // Of one of the warp's tokens, in bf16.
  BLOCKGEMM_DEVICE uint16_t* Row(int row) const {
    return reinterpret_cast<uint16_t*>(shared_ + params_.staged +
                                       (threadIdx.x / kLanes * kWarpRows + row) *
                                           ExpertShared::kStagedPitch);
  }

  // Takes the warp's rows as written, up to `columns` of each. A lane will store one of them. Their
  // turns are spread over the next tile: all at once, they would hold up the warp and the weights.
  BLOCKGEMM_DEVICE void Schedule(const TokenTile& tile, int first_token, int column, int columns) {
    PublishToWgmma();
    __syncwarp();
    const int n = params_.finish.n;
    const int token = first_token + Lane();
    to_ = static_cast<uint16_t*>(params_.finish.y) + (int64_t{tile.first_row + token} * n + column);
    bytes_ = min(columns, n - column) * 2;
    const bool exists = Lane() < kWarpRows && token < tile.tokens && column < n;
    turn_ = exists ? Lane() * params_.prepare.k_tiles / kWarpRows : kNever;
  }

  BLOCKGEMM_DEVICE void StoreDue(int k_tile) {
    if (turn_ != k_tile) return;
    StartBulkStore(to_, SharedAddress(Row(Lane())), bytes_);
    turn_ = kNever;
  }

  BLOCKGEMM_DEVICE void Drain() {
    if (turn_ != kNever) StoreDue(turn_);
    WaitForOwnStores();
  }

 private:
  static constexpr int kNever = -1;

  const ExpertParams& params_;
  uint8_t* shared_;
  uint16_t* to_ = nullptr;
  int bytes_ = 0;
  int turn_ = kNever;  // A tile of K.
};

}  // namespace blockgemm::gpu

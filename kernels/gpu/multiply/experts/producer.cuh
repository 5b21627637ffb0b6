// The experts kernel's producer warpgroup: it claims output tiles, and fills the ring for them.
#pragma once

#include "kernels/gpu/multiply/experts/loader.cuh"

namespace blockgemm::gpu {

template <typename Config>
class ExpertProducer {
  static constexpr int kBarrier = kConsumerBarrier;  // The consumers have no use for it here.
  // Of a block row, asked of L2 while the kernel before this one still prepares X.
  static constexpr int kEarlyBytes = 16 << 10;

 public:
  BLOCKGEMM_DEVICE ExpertProducer(const ExpertParams& params, uint8_t* shared, int warp)
      : params_(params), shared_(shared), ring_(shared, params.stages), warp_(warp) {}

  BLOCKGEMM_DEVICE void Run() {
    int work = blockIdx.x;
    Slots<Config> slots(shared_);
    bool first = true;
#pragma unroll 1
    for (;; slots = slots.Next(), first = false) {
      slots.WaitUntilEmpty();
      Slot<Config>& slot = slots.current();
      if (warp_ == 0) Describe(work, slot);
      SyncThreads(kBarrier, kWarpgroup);
      if (slot.tile.tokens <= 0) break;
      const uint8_t* weights = OwnBlockRow(slot);
      if (!params_.waits_for_tiles) AwaitOperands(slot, weights, first);
      if (HasColumnFactors<Config>(params_)) RequestColumnFactors(slot);
      const TileLoader<Config> loader(params_, slot, weights, warp_);
      RequestRowMultipliers(slot);
      SyncThreads(kBarrier, kWarpgroup);  // The arrivals for weights then cover stores to the slot.
      // Once the ring has gone round, the consumers are past the tile before.
      const int reports_at = first ? 0 : min(params_.stages + 1, k_tiles());
      const int last = k_tiles() - 1;
#pragma unroll 1
      for (int done = 0; done <= last;) {
        // As late as hides its latency: a tile claimed early could have gone to an idle block.
        if (done == last && warp_ == 0) work = Claim();
        const int end = done == last ? k_tiles() : done < reports_at ? min(reports_at, last) : last;
        loader.Request(ring_, done, end);
        done = end;
        if (done == reports_at) Report(slots.Previous());
      }
    }
    ShowTheEnd();
    if (!first) Report(slots.Previous());
    WaitForPreviousKernel();  // The next one takes the end of this one for the end of both.
    WaitForOwnCopies();
  }

 private:
  BLOCKGEMM_DEVICE int k_tiles() const { return params_.prepare.k_tiles; }

  // For the first warp. Its part of the list is fetched now: any later, it would queue behind the
  // last stage's copies.
  BLOCKGEMM_DEVICE int Claim() const {
    const int work = gridDim.x + FromLane(Lane() == 0 ? atomicAdd(params_.claimed, 1) : 0, 0);
    const int own = work / params_.row_tiles_divisor / kLanes * kLanes + Lane();
    PrefetchToL1(params_.prepare.groups.tiles + min(own, params_.listed_tiles - 1));
    return work;
  }

  // For the first warp. Work goes down N within a band of token tiles, so that the blocks which run
  // together share their weights in L2. A band is an expert's part of a run of 32 in the list,
  // which ends in empty tiles.
  BLOCKGEMM_DEVICE void Describe(int work, Slot<Config>& slot) const {
    const int index = work / params_.row_tiles_divisor;
    const int run = index / kLanes * kLanes;
    const TokenTile own = run + Lane() < params_.listed_tiles
                              ? params_.prepare.groups.tiles[run + Lane()]
                              : TokenTile{};
    const int key = own.tokens > 0 ? own.matrix : -1;
    const uint32_t band = __ballot_sync(~0U, key == FromLane(key, index - run));
    const int first = __ffs(band) - 1;
    const uint32_t width = __popc(band);
    const uint32_t within = work - (run + first) * params_.row_tiles;
    if (Lane() != first + within % width) return;
    slot.tile = own;
    slot.first_block = within / width * Config::kWhole.blocks;
    slot.shares_weights = width > 1;
  }

  // For the second product. A block's first tile asks L2 for weights meanwhile. Waiting for a
  // counter cannot deadlock, since this kernel starts only once all blocks before it have.
  BLOCKGEMM_DEVICE void AwaitOperands(const Slot<Config>& slot, const uint8_t* weights,
                                      bool first) const {
    if (first && weights != nullptr && ElectLane())
      PrefetchToL2(weights, min(params_.block_row_bytes, kEarlyBytes));
    if (params_.awaits != nullptr) {
      WaitForZero(params_.awaits + slot.tile.matrix);
    } else if (first) {
      WaitForPreviousKernel();
    }
  }

  // Tells the next kernel of a finished tile. That takes a fence, for which the consumers have no
  // time.
  BLOCKGEMM_DEVICE void Report(const Slots<Config>& slots) const {
    if (params_.reports == nullptr) return;
    if (ProducerThread() == 0) {
      slots.WaitUntilFinished();
      CountDown(params_.reports + slots.current().tile.matrix);
    }
    __syncwarp();
  }

  // Null if the tile has no block for this warp.
  BLOCKGEMM_DEVICE const uint8_t* OwnBlockRow(const Slot<Config>& slot) const {
    const int index = slot.first_block + warp_;
    if (warp_ >= Config::kWhole.blocks || index >= params_.row_blocks) return nullptr;
    const int block_row = slot.tile.matrix * params_.row_blocks + RowBlock(params_, index);
    return params_.blocks + int64_t{block_row} * params_.block_row_bytes;
  }

  BLOCKGEMM_DEVICE void RequestColumnFactors(Slot<Config>& slot) const {
    const FinishParams& finish = params_.finish;
#pragma unroll 1
    for (uint32_t row = ProducerThread(); row < Config::kRows; row += kWarpgroup) {
      const int own =
          RowBlock(params_, slot.first_block + row / kBlockRows) * kBlockRows + row % kBlockRows;
      const int64_t column = int64_t{slot.tile.matrix} * finish.n + min(own, finish.n - 1);
      StartCopy(slot.column_multipliers + row, finish.column_multipliers + column);
      if (finish.bias != nullptr) {
        StartCopy(slot.bias + row, finish.bias + column);
      } else {
        slot.bias[row] = 0.0F;
      }
    }
  }

  BLOCKGEMM_DEVICE void RequestRowMultipliers(Slot<Config>& slot) const {
    const TokenTile tile = slot.tile;
#pragma unroll
    for (int first = 0; first < Config::kWhole.tokens; first += kWarpgroup) {
      const int token = first + ProducerThread();
      const float* from = params_.prepare.operands.multipliers + SourceRow(params_, tile, token);
      if (token < tile.tokens) StartCopy(slot.row_multipliers + token, from);
    }
  }

  // A stage without bytes shows the consumers the slot without tokens.
  BLOCKGEMM_DEVICE void ShowTheEnd() const {
    ring_.WaitUntilEmpty();
    Arrive(ring_.full());
    if (ElectLane()) Arrive(ring_.full());
  }

  const ExpertParams& params_;
  uint8_t* shared_;
  Ring<Config> ring_;
  int warp_;
};

}  // namespace blockgemm::gpu

// The experts kernel's producer warpgroup: it claims output tiles, and fills the ring for them.
//
// A prepared row of X is one line of 128 bytes for each tile of K, or two in bf16. Eight threads
// copy a line, and swizzle it on the way. Warp j also asks for the tile's j-th block of weights.
#pragma once

#include "kernels/gpu/multiply/experts/slots.cuh"

namespace blockgemm::gpu {

template <typename Config>
class ExpertProducer {
  static constexpr int kTokens = Config::kWhole.tokens;
  static constexpr int kStep = Config::kWhole.step;
  static constexpr int kLinesPerTile = SizeOf(Config::kUnit);
  static constexpr int kBlockPitch = Config::kShared.block_bytes;
  static constexpr int kBarrier = kConsumerBarrier;  // The consumers have no use for it here.
  // Of a block row, asked of L2 while the kernel before this one still prepares X.
  static constexpr int kEarlyBytes = 16 << 10;

 public:
  // Each thread arrives for its copies, and one of each warp for its block of weights.
  static constexpr int kArrivals = kWarpgroup + kWarpgroup / kLanes;

  BLOCKGEMM_DEVICE ExpertProducer(const ExpertParams& params, uint8_t* shared, int warp)
      : params_(params), shared_(shared), ring_(shared, params.stages), warp_(warp) {}

  BLOCKGEMM_DEVICE void Run() {
    int work = blockIdx.x;
    Slots<Config> slots(shared_);
    bool first = true;
#pragma unroll 1
    for (;; slots.Advance(), first = false) {
      slots.WaitUntilEmpty();
      Slot<Config>& slot = slots.current();
      if (warp_ == 0) Describe(FromLane(work, 0), slot);
      SyncThreads(kBarrier, kWarpgroup);
      const int tokens = slot.tile.tokens;
      if (tokens <= 0) break;
      const uint8_t* weights = OwnBlockRow(slot);
      if (!params_.waits_for_tiles) AwaitOperands(slot, weights, first);
      RequestColumns(slot);
      ListTokens(slot);
      SyncThreads(kBarrier, kWarpgroup);
      // Once the ring has gone round, the consumers are past the tile before.
      const int reports_at = first ? -1 : min(params_.stages, k_tiles() - 1);
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles(); ++k_tile) {
        // As late as hides its latency: a tile claimed early could have gone to an idle block.
        if (k_tile == k_tiles() - 1 && Thread() == 0) work = Claim();
        ring_.WaitUntilEmpty();
        RequestWeights(slot, weights, k_tile);
        RequestTokens(tokens, k_tile);
        ArriveAfterOwnCopies(ring_.full());
        ring_ = ring_.Next();
        if (k_tile == reports_at) Report(slots.Previous());
      }
    }
    ShowTheEnd();
    if (!first) Report(slots.Previous());
    WaitForPreviousKernel();  // The next one takes the end of this one for the end of both.
    WaitForOwnCopies();
  }

 private:
  BLOCKGEMM_DEVICE static uint32_t Thread() { return threadIdx.x % kWarpgroup; }
  BLOCKGEMM_DEVICE int k_tiles() const { return params_.prepare.k_tiles; }

  // The first line of each token's row. The four that a thread copies of every 64 lie together.
  BLOCKGEMM_DEVICE uint32_t* LineOf(uint32_t token) const {
    const uint32_t index = kTokens < 64 ? token : (token & ~63U) + token % 16 * 4 + token / 16 % 4;
    return reinterpret_cast<uint32_t*>(shared_ + ExpertShared::kLines) + index;
  }

  BLOCKGEMM_DEVICE int Claim() const { return gridDim.x + atomicAdd(params_.claimed, 1); }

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
    if (Thread() == 0) {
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

  BLOCKGEMM_DEVICE void RequestColumns(Slot<Config>& slot) const {
    const FinishParams& finish = params_.finish;
#pragma unroll 1
    for (uint32_t row = Thread(); row < Config::kRows; row += kWarpgroup) {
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

  BLOCKGEMM_DEVICE void ListTokens(Slot<Config>& slot) const {
#pragma unroll 1
    for (int token = Thread(); token < slot.tile.tokens; token += kWarpgroup) {
      const int row = slot.tile.first_row + token;
      const int source = params_.sources == nullptr ? row : params_.sources[row];
      *LineOf(token) = static_cast<uint32_t>(source) * (k_tiles() * kLinesPerTile);
      StartCopy(slot.row_multipliers + token, params_.prepare.operands.multipliers + source);
    }
  }

  BLOCKGEMM_DEVICE void RequestWeights(const Slot<Config>& slot, const uint8_t* block_row,
                                       int k_tile) const {
    if (!ElectLane()) return;
    const int block_bytes = LayoutIn<Config::kPacking>(params_).bytes();
    const int copied = Config::kWhole.swapped ? kBlockPitch : block_bytes;
    ArriveAndExpect(ring_.full(), block_row == nullptr ? 0 : copied);
    if (block_row == nullptr) return;
    const uint8_t* block = block_row + k_tile * block_bytes;
    const uint32_t to = SharedAddress(ring_.stage()) + Config::kShared.blocks + warp_ * kBlockPitch;
    const uint64_t policy = slot.shares_weights ? kEvictNormal : kEvictFirst;
    BulkCopy(to, block, copied, ring_.full(), policy);
    if constexpr (Config::kFloatScale) {
      StartCopy(reinterpret_cast<float*>(ring_.stage() + Config::kShared.weight_scales) + warp_,
                reinterpret_cast<const float*>(block + copied));
    }
  }

  // Places past the last token keep what they held. Their sums are never stored.
  BLOCKGEMM_DEVICE void RequestTokens(int tokens, int k_tile) const {
    const Operands& operands = params_.prepare.operands;
    const uint32_t own = Thread() / 8;
    const uint32_t unit = Thread() % 8;
    const uint8_t* from = operands.values + (k_tile * kLinesPerTile * 128 + unit * 16);
    const uint32_t second_lines = CeilDiv<uint32_t>(tokens, kStep) * kStep * 128;
    uint32_t to = SharedAddress(ring_.stage()) + own * 128 + (unit ^ own % 8) * 16;
    const auto copy = [&](uint32_t offset, uint32_t line) {
      const uint8_t* source = gpu::Advance(from, line, 128);
      StartCopy(to + offset, source);
      if constexpr (kLinesPerTile == 2) StartCopy(to + second_lines + offset, source + 128);
    };
    int done = 0;
#pragma unroll 1
    for (; kTokens >= 64 && done + 64 <= tokens; done += 64, to += 64 * 128) {
      const uint4 lines = *reinterpret_cast<const uint4*>(LineOf(own) + done);
      copy(0, lines.x);
      copy(16 * 128, lines.y);
      copy(32 * 128, lines.z);
      copy(48 * 128, lines.w);
    }
#pragma unroll 1
    for (int token = done + own; token < tokens; token += 16, to += 16 * 128)
      copy(0, *LineOf(token));
    if (Config::kFloatScale && Thread() < tokens) {
      StartCopy(reinterpret_cast<float*>(ring_.stage() + Config::kShared.x_scales) + Thread(),
                operands.block_scales + (*LineOf(Thread()) + k_tile));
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

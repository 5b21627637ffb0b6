// The client's shared-memory half. Private to the library.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/client.h"
#include "client/cpp/region_channel.h"

namespace blockgemm {

class Region final : public SharedRegion {
 public:
  static absl::StatusOr<std::unique_ptr<Region>> Open(const std::string& socket,
                                                      const std::string& ticket,
                                                      int64_t input_bytes);

  MutableBytes input() const override { return data_.first(input_bytes_); }
  // RESOURCE_EXHAUSTED if the call does not fit.
  absl::StatusOr<GemmResult> Gemm(const GemmRequest& request, const CallOptions& options) override;

  // What the last call left behind: an answer, a call that outlasted its deadline, or no server.
  RegionChannel::State state() const { return state_; }

 private:
  Region(std::unique_ptr<RegionChannel> channel, size_t input_bytes);

  absl::Status Await(RegionChannel::Clock::time_point deadline);
  // Copies in the operands that lie elsewhere, and returns the room that is left for Y.
  absl::StatusOr<MutableBytes> Place(GemmRequest& request) const;

  const std::unique_ptr<RegionChannel> channel_;
  const MutableBytes data_;
  const size_t input_bytes_;
  RegionChannel::State state_ = RegionChannel::State::kIdle;
  // Kept between calls for their capacity.
  GemmRequest placed_;
  std::string serialized_;
};

// Copies the Y of a region's result to `out`, or to memory that the result then owns.
absl::StatusOr<GemmResult> MoveOutput(GemmResult result, MutableBytes out);

}  // namespace blockgemm

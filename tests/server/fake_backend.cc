#include "tests/server/fake_backend.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "kernels/status.h"

namespace blockgemm::test {

class FakeBackend::TrackedWeight final : public Weight {
 public:
  TrackedWeight(FakeBackend& owner, std::unique_ptr<Weight> real)
      : Weight(real->spec()), owner_(owner), real_(std::move(real)) {
    ++owner_.live_weights;
  }
  ~TrackedWeight() override {
    owner_.last_freer = std::this_thread::get_id();
    --owner_.live_weights;
  }

  static const Weight& Real(const Weight& weight) {
    return *dynamic_cast<const TrackedWeight&>(weight).real_;
  }
  int64_t device_bytes() const override { return real_->device_bytes(); }
  bool wide_scales() const override { return real_->wide_scales(); }

 private:
  FakeBackend& owner_;
  std::unique_ptr<Weight> real_;
};

void FakeBackend::Hold() {
  const absl::MutexLock lock(&mutex_);
  open_ = false;
}

void FakeBackend::Release() {
  const absl::MutexLock lock(&mutex_);
  open_ = true;
}

std::vector<FakeBackend::Launch> FakeBackend::launches() const {
  const absl::MutexLock lock(&mutex_);
  return launches_;
}

absl::StatusOr<std::unique_ptr<Weight>> FakeBackend::Load(const WeightSource& source, int threads) {
  BLOCKGEMM_ASSIGN_OR_RETURN(auto real, real_->Load(source, threads));
  return std::make_unique<TrackedWeight>(*this, std::move(real));
}

std::vector<Tactic> FakeBackend::Tactics(const Problem& problem) const {
  ++tactic_queries;
  if (!made_up_tactics) return real_->Tactics(problem);
  std::vector<Tactic> tactics = {{.id = 0, .name = "split", .order = 1},
                                 {.id = 1, .name = "narrow", .order = 2},
                                 {.id = 2, .name = "wide", .order = 2}};
  const int first = (problem.m > 4 ? 1 : 0) + (problem.m > 16 ? 1 : 0);
  std::swap(tactics[0], tactics[first]);
  return tactics;
}

int64_t FakeBackend::MaxRows(const WeightShape& shape, const GemmOptions& options) const {
  return std::min<int64_t>(max_rows, real_->MaxRows(shape, options));
}

absl::StatusOr<RunTimes> FakeBackend::Run(const Weight& weight, const Tactic& tactic,
                                          const GemmOptions& options, absl::Span<const Rows> pieces,
                                          absl::Span<const int32_t> group_rows) {
  int64_t rows = 0;
  for (const Rows& piece : pieces) rows += piece.m;
  EXPECT_LE(rows, MaxRows(weight.spec().shape, options));
  last_runner = std::this_thread::get_id();
  {
    const absl::MutexLock lock(&mutex_);
    launches_.push_back({rows, std::string(tactic.name)});
    mutex_.Await(absl::Condition(&open_));
  }
  if (lost) return absl::UnavailableError("the device is lost");
  const Problem problem = {.shape = weight.spec().shape,
                           .wide_scales = weight.wide_scales(),
                           .m = 1,
                           .recipe = options.activation.recipe};
  return real_->Run(TrackedWeight::Real(weight),
                    made_up_tactics ? real_->Tactics(problem).front() : tactic, options, pieces,
                    group_rows);
}

absl::StatusOr<absl::Duration> FakeBackend::Time(const Weight& weight, const Problem& problem,
                                                 const Tactic& tactic) {
  if (made_up_tactics) return absl::Microseconds(10 - tactic.id);
  return real_->Time(TrackedWeight::Real(weight), problem, tactic);
}

}  // namespace blockgemm::test

#include "kernels/sharing/slab.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <memory>

#include "kernels/sharing/device.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

class Slabs : public testing::Test {
 protected:
  const std::unique_ptr<SharingDevice> device = Must(OpenSharingDevice("cpu", 1));
  SlabPool pool{[this](int64_t bytes) { return device->CreateSlab(bytes); }};
};

TEST_F(Slabs, SmallWeightsShareOneAndFillItsGaps) {
  const auto first = Must(pool.Allocate(1));
  auto second = Must(pool.Allocate(2048));
  const auto third = Must(pool.Allocate(1025));
  EXPECT_EQ(third->slab, first->slab);
  EXPECT_EQ(second->offset, 1024);
  EXPECT_EQ(third->offset, 3072);

  second.reset();
  EXPECT_EQ(Must(pool.Allocate(2049))->offset, 5120);
  EXPECT_EQ(Must(pool.Allocate(2048))->offset, 1024);
}

TEST_F(Slabs, AFullOneIsFollowedByAnotherAndGoesWithItsLastWeight) {
  auto first = Must(pool.Allocate(SlabPool::kSlabBytes / 2));
  auto second = Must(pool.Allocate(SlabPool::kSlabBytes / 2));
  const std::weak_ptr<const Slab> full = first->slab;
  EXPECT_EQ(second->slab, first->slab);
  EXPECT_NE(Must(pool.Allocate(1))->slab, first->slab);
  EXPECT_EQ(Must(pool.Allocate(SlabPool::kSlabBytes + 1024))->slab->bytes(),
            SlabPool::kSlabBytes + 1024);

  first.reset();
  EXPECT_FALSE(full.expired());
  second.reset();
  EXPECT_TRUE(full.expired());
}

TEST_F(Slabs, SuccessorsKeepTheirOffsetsAndShareASlabToo) {
  const auto first = Must(pool.Allocate(1024));
  auto second = Must(pool.Allocate(2048));
  const auto next_second = Must(pool.Allocate(2048, second.get()));
  const auto next_first = Must(pool.Allocate(1024, first.get()));
  EXPECT_EQ(next_second->offset, second->offset);
  EXPECT_EQ(next_first->offset, first->offset);
  EXPECT_NE(next_first->slab, first->slab);
  EXPECT_EQ(next_first->slab, next_second->slab);

  EXPECT_NE(Must(pool.Allocate(2048, next_second.get()))->slab, first->slab);
  second.reset();
  EXPECT_EQ(Must(pool.Allocate(2048, next_second.get()))->slab, first->slab);
}

TEST_F(Slabs, OneTakesTheAddressesOfAnother) {
  const auto import = [this](uint8_t value) {
    const auto slab = Must(device->CreateSlab(4096));
    slab->data()[7] = value;
    return Must(device->ImportSlab(Must(slab->Export()).get(), 4096));
  };
  auto old = import(1);
  const auto successor = import(2);
  const volatile uint8_t* const data = Must(old->Map());
  EXPECT_EQ(data[7], 1);
  Must(successor->TakeAddressesOf(*old));
  old.reset();
  EXPECT_EQ(data[7], 2);
}

TEST_F(Slabs, AnImporterReadsLaterWritesButCannotMakeAny) {
  const auto slab = Must(device->CreateSlab(4096));
  const FileDescriptor shared = Must(slab->Export());
  const auto imported = Must(device->ImportSlab(shared.get(), 4096));
  uint8_t* const data = Must(imported->Map());
  slab->data()[7] = 42;
  EXPECT_EQ(data[7], 42);

  EXPECT_EQ(mmap(nullptr, 4096, PROT_WRITE, MAP_SHARED, shared.get(), 0), MAP_FAILED);
  EXPECT_NE(mprotect(data, 4096, PROT_WRITE), 0);
  EXPECT_EQ(write(shared.get(), "x", 1), -1);
  EXPECT_NE(ftruncate(shared.get(), 0), 0);
}

}  // namespace
}  // namespace blockgemm::test

// The conformance suite on the lane model.
//
//   lane_conformance GPU [GoogleTest's flags]
//
// Without a --gtest_filter it runs every test, which takes hours; CMakeLists.txt has the small
// ones.

#include <gtest/gtest.h>

#include <iostream>

#include "tests/kernels/conformance/harness.h"
#include "tests/lanes/backend.h"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  auto backend = blockgemm::lanes::OpenModel(argc == 2 ? argv[1] : "");
  if (!backend.ok()) {
    std::cerr
        << backend.status()
        << "\nusage: lane_conformance sm_89|sm_100|sm_120|gfx942|gfx950 [GoogleTest's flags]\n";
    return 2;
  }
  blockgemm::test::Backends().push_back(*std::move(backend));
  const int result = RUN_ALL_TESTS();
  blockgemm::test::Backends().clear();
  std::cout << blockgemm::test::FailureSummary();
  return result;
}

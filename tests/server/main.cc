#include <gmock/gmock.h>

#include <string_view>

#include "tests/server/test_server.h"

// --device=cuda:0 runs the servers on a GPU.
int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  constexpr std::string_view kFlag = "--device=";
  for (const std::string_view argument : absl::MakeSpan(argv, argc)) {
    if (argument.starts_with(kFlag)) blockgemm::test::TestDevice() = argument.substr(kFlag.size());
  }
  return RUN_ALL_TESTS();
}

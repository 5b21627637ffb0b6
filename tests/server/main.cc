#include <gmock/gmock.h>

#include <string_view>

#include "tests/server/process.h"
#include "tests/server/test_server.h"

// --device=cuda:0 runs the servers on a GPU.
int main(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]).starts_with(blockgemm::test::kScripted)) {
    return blockgemm::test::ScriptedMain(argc, argv);
  }
  testing::InitGoogleMock(&argc, argv);
  constexpr std::string_view kFlag = "--device=";
  for (const std::string_view argument : absl::MakeSpan(argv, argc)) {
    if (argument.starts_with(kFlag)) blockgemm::test::TestDevice() = argument.substr(kFlag.size());
  }
  return RUN_ALL_TESTS();
}

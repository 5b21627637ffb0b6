add_library(blockgemm_test_support STATIC layers.cc operands.cc vectors.cc)
target_link_libraries(blockgemm_test_support
  PUBLIC blockgemm_kernels GTest::gmock
  PRIVATE nlohmann_json::nlohmann_json)

# Formats, the reference and the back ends, without gRPC or protobuf.

add_library(blockgemm_kernels STATIC
  parallel.cc
)
# The recipes are inline, so whoever includes them must also round after every operation.
target_compile_options(blockgemm_kernels PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
target_link_libraries(blockgemm_kernels
  PUBLIC absl::function_ref absl::inlined_vector absl::span absl::status absl::statusor
    absl::strings absl::synchronization absl::time Threads::Threads
  PRIVATE absl::str_format hwy::hwy $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

if(BLOCKGEMM_CUDA AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/gpu/CMakeLists.txt)
  add_subdirectory(gpu)
endif()

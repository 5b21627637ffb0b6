blockgemm_add_test(kernels_test
  SOURCES activation_test.cc backend_test.cc formats_test.cc gating_test.cc self_test_test.cc
    source_test.cc tactics_test.cc
  LIBRARIES blockgemm_test_support hwy::hwy)

# The lane model runs these too.
add_library(blockgemm_conformance OBJECT
  conformance/accuracy_test.cc
  conformance/determinism_test.cc
  conformance/ffn_harness.cc
  conformance/ffn_test.cc
  conformance/harness.cc
  conformance/int4_test.cc
  conformance/known_answers_test.cc
  conformance/loading_test.cc
  conformance/options_test.cc
  conformance/vectors_test.cc)
target_link_libraries(blockgemm_conformance PUBLIC blockgemm_test_support)
blockgemm_add_test(conformance SOURCES conformance/main.cc LIBRARIES blockgemm_conformance)

if(BLOCKGEMM_CUDA OR BLOCKGEMM_HIP)
  add_subdirectory(gpu)
endif()

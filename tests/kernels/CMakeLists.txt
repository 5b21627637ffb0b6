blockgemm_add_test(kernels_test
  SOURCES activation_test.cc backend_test.cc formats_test.cc self_test_test.cc source_test.cc
    tactics_test.cc
  LIBRARIES blockgemm_test_support hwy::hwy)

blockgemm_add_test(conformance
  SOURCES
    conformance/accuracy_test.cc
    conformance/determinism_test.cc
    conformance/harness.cc
    conformance/known_answers_test.cc
    conformance/main.cc
    conformance/options_test.cc
    conformance/vectors_test.cc
  LIBRARIES blockgemm_test_support)

if(BLOCKGEMM_CUDA)
  add_subdirectory(gpu)
endif()

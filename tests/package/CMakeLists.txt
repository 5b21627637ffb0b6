if(BLOCKGEMM_CUDA)
  blockgemm_add_test(library_test
    SOURCES backend_test.cc ffn_test.cc gpu_fixture.cc guarded_buffer.cc library_test.cc
    LIBRARIES blockgemm_test_support CUDA::cudart_static)
  target_link_options(library_test PRIVATE LINKER:--wrap=cudaMalloc)
  set_tests_properties(library_test PROPERTIES RUN_SERIAL ON)  # It watches free device memory.
endif()

add_test(NAME installed_package
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/installed_package_test.sh
    ${PROJECT_BINARY_DIR} $<TARGET_FILE:blockgemm-server> ${CMAKE_CXX_COMPILER})

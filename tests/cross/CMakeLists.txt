add_executable(self_test self_test.cc)
target_link_libraries(self_test PRIVATE blockgemm_kernels)
set_target_properties(self_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin/tests)

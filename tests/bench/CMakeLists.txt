blockgemm_add_test(bench_test SOURCES bench_test.cc LIBRARIES blockgemm_bench)

if(BLOCKGEMM_CUDA)
  blockgemm_add_test(regret_test SOURCES regret_test.cc LIBRARIES blockgemm_bench blockgemm_test_support)
  target_compile_definitions(regret_test PRIVATE BLOCKGEMM_SWEEP="${PROJECT_SOURCE_DIR}/bench/sweep.csv")
endif()

add_subdirectory(gemm)

find_library(BLOCKGEMM_OPENBLAS openblas)
if(BLOCKGEMM_OPENBLAS)
  add_executable(blockgemm-cpu-versus-blas cpu_versus_blas.cc)
  target_link_libraries(blockgemm-cpu-versus-blas PRIVATE blockgemm_kernels ${BLOCKGEMM_OPENBLAS})
endif()
add_subdirectory(echo)

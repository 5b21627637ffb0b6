add_subdirectory(gemm)

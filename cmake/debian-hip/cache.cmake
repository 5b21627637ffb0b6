# For `cmake -C`: compiles the HIP back end with Debian 12's Clang 22 and HIP 5.2, in place of ROCm.
# That runtime predates gfx942 and gfx950, so the result checks the code and cannot run it. This
# directory stands in for ROCm's root, and holds every workaround that it takes.

set(BLOCKGEMM_CUDA OFF CACHE BOOL "")
set(CMAKE_HIP_COMPILER clang++-22 CACHE STRING "")
set(CMAKE_HIP_COMPILER_ROCM_ROOT ${CMAKE_CURRENT_LIST_DIR} CACHE PATH "")
# Debian's device libraries have neither GPU.
set(CMAKE_HIP_FLAGS "-nogpulib -include ${CMAKE_CURRENT_LIST_DIR}/device_library.h" CACHE STRING "")

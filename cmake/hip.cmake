# The HIP back end, on wherever ROCm is found and CUDA is not. It is written for ROCm 7.

find_program(BLOCKGEMM_ROCM_CLANG clang++ HINTS ENV ROCM_PATH PATHS /opt/rocm
  PATH_SUFFIXES llvm/bin NO_DEFAULT_PATH)
set(wants_hip OFF)
if((CMAKE_HIP_COMPILER OR BLOCKGEMM_ROCM_CLANG) AND NOT BLOCKGEMM_CUDA)
  set(wants_hip ON)
endif()
option(BLOCKGEMM_HIP "Build the HIP back end" ${wants_hip})
if(NOT BLOCKGEMM_HIP)
  return()
endif()
if(BLOCKGEMM_CUDA)
  message(FATAL_ERROR "A build has one GPU back end: turn off BLOCKGEMM_CUDA or BLOCKGEMM_HIP")
endif()

if(NOT CMAKE_HIP_COMPILER AND BLOCKGEMM_ROCM_CLANG)
  set(CMAKE_HIP_COMPILER ${BLOCKGEMM_ROCM_CLANG})
endif()
set(CMAKE_HIP_ARCHITECTURES gfx942 gfx950 CACHE STRING "GPU architectures to compile for")
set(CMAKE_HIP_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
enable_language(HIP)
list(APPEND CMAKE_PREFIX_PATH ${CMAKE_HIP_COMPILER_ROCM_ROOT})
find_package(hip CONFIG REQUIRED)

set(CMAKE_HIP_STANDARD 20)
set(CMAKE_HIP_STANDARD_REQUIRED ON)

# The recipes need IEEE arithmetic and the decoders subnormals. Unlike nvcc, Clang does not include
# the runtime's header by itself.
add_compile_options("$<$<COMPILE_LANGUAGE:HIP>:-Wall;-ffp-contract=off;SHELL:-include hip/hip_runtime.h>"
  "$<$<COMPILE_LANGUAGE:HIP>:-fhip-fp32-correctly-rounded-divide-sqrt;-fno-gpu-flush-denormals-to-zero>")

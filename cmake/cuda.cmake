# The CUDA back end, on wherever nvcc 13 or later is found.

find_program(BLOCKGEMM_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
set(has_nvcc OFF)
if(CMAKE_CUDA_COMPILER)
  set(has_nvcc ON)
elseif(BLOCKGEMM_NVCC)
  execute_process(COMMAND ${BLOCKGEMM_NVCC} --version OUTPUT_VARIABLE nvcc_banner)
  if(nvcc_banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_GREATER_EQUAL 13)
    set(has_nvcc ON)
  else()
    message(WARNING "${BLOCKGEMM_NVCC} is older than CUDA 13, so the CUDA back end is left out")
  endif()
endif()
option(BLOCKGEMM_CUDA "Build the CUDA back end" ${has_nvcc})
if(NOT BLOCKGEMM_CUDA)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND BLOCKGEMM_NVCC)
  set(CMAKE_CUDA_COMPILER ${BLOCKGEMM_NVCC})
endif()
set(CMAKE_CUDA_ARCHITECTURES 90a-real CACHE STRING "GPU architectures to compile for")
# The static runtime opens the driver on first use, so programs also start on hosts without one.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

# The native kernels follow from the list, so it has to be spelled out. GPUs that `all` does not
# name run sm_80's PTX.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "^all")
  set(CMAKE_CUDA_ARCHITECTURES 80 89-real 90a-real 100-real 120-real)
elseif(CMAKE_CUDA_ARCHITECTURES STREQUAL native)
  set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
endif()

# These let an H100 run code that is meant for other GPUs.
option(BLOCKGEMM_HIP_ON_CUDA "Build the HIP back end's host code, on CUDA's runtime" OFF)
option(BLOCKGEMM_CUBLASLT_ON_HOPPER "Treat Hopper as sm_100, where cuBLASLt serves" OFF)
mark_as_advanced(BLOCKGEMM_HIP_ON_CUDA BLOCKGEMM_CUBLASLT_ON_HOPPER)

if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know nvcc's flag for C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)

# No contraction here either: a kernel that wants a fused multiply-add says fmaf.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr;-Xcompiler=-Wall,-ffp-contract=off>")

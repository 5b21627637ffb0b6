# One set of sources serves CUDA, HIP and the lane model, which each build it with these functions.

# Adds the GPU back end to `target`, on the runtime of `vendor`: cuda or hip. Kernels are compiled as
# `language`: CUDA, HIP or CXX. Further arguments name the generations that get kernels of their own,
# such as sm_90a or gfx950.
function(blockgemm_add_gpu_backend target language vendor)
  set(generations ${ARGN})
  set(folder ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  add_host_sources(
    device.cc gemm.cc
    host/backend.cc host/pins.cc host/staging.cc
    layout/pack.cc load/loader.cc load/packed_weight.cc
    moe/ffn.cc moe/workspace.cc
    multiply/cost.cc multiply/families.cc multiply/family.cc
    plan/prepare.cc plan/product.cc plan/tactics.cc
    vendor/owned.cc vendor/runtime.cc vendor/${vendor}/runtime.cc)
  add_device_sources(any
    host/transfer.cu load/pack.cu load/quantize.cu
    moe/combine.cu moe/gate.cu moe/sort.cu moe/weigh.cu steps/prepare.cu steps/rearrange.cu)
  target_link_libraries(${target} PRIVATE absl::cleanup absl::memory)
  if(vendor STREQUAL hip)
    list(JOIN generations , targets)
    target_compile_definitions(${target} PRIVATE BLOCKGEMM_HIP BLOCKGEMM_HIP_TARGETS="${targets}")
  endif()

  file(GLOB families CONFIGURE_DEPENDS ${folder}/multiply/*/family.cmake)
  foreach(family IN LISTS families)
    cmake_path(GET family PARENT_PATH folder)
    include(${family})
  endforeach()
endfunction()

# The rest are called from above, whose variables they read, and from each family.cmake. Paths start
# at `folder`. Those that take a generation, or `any`, do nothing in a build without it.

function(add_host_sources)
  list(TRANSFORM ARGN PREPEND ${folder}/)
  target_sources(${target} PRIVATE ${ARGN})
endfunction()

macro(enter_generation generation)
  if(NOT "${generation}" STREQUAL any AND NOT "${generations}" MATCHES "(^|;)${generation}")
    return()
  endif()
  set(device_target ${target})
  if(TARGET ${target}_${generation})
    set(device_target ${target}_${generation})
  endif()
endmacro()

function(add_device_sources generation)
  enter_generation(${generation})
  list(TRANSFORM ARGN PREPEND ${folder}/)
  target_sources(${device_target} PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} TARGET_DIRECTORY ${device_target} PROPERTIES LANGUAGE ${language})
endfunction()

# Each specialization of the lookup in kernel.cuh gets a source file, so that they compile in parallel.
function(add_kernels generation)
  enter_generation(${generation})
  file(RELATIVE_PATH header ${PROJECT_SOURCE_DIR} ${folder}/kernel.cuh)
  set(folder ${CMAKE_CURRENT_BINARY_DIR})
  foreach(specialization IN LISTS ARGN)
    string(MAKE_C_IDENTIFIER ${specialization} name)
    file(CONFIGURE OUTPUT ${name}.cu CONTENT "#include \"${header}\"
namespace blockgemm::gpu { template const void* ${specialization}(int, InputCase); }
")
    add_device_sources(${generation} ${name}.cu)
  endforeach()
endfunction()

# Tells compiled.h that the build has the generation's kernels.
function(define_for generation definition)
  enter_generation(${generation})
  target_compile_definitions(${target} PRIVATE ${definition})
  target_compile_definitions(${device_target} PRIVATE ${definition})
endfunction()

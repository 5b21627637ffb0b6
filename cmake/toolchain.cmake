# Compiler, linker and output settings that hold for every target.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, RelWithDebInfo or Debug" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include_directories(${PROJECT_SOURCE_DIR})

# A fused multiply-add rounds once where the quantization recipes round twice.
add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-ffp-contract=off>)
# Designated initializers are meant to leave fields at their defaults.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

# gRPC brings some 60 shared libraries along; a program loads only those that it uses.
add_link_options(LINKER:--as-needed)

# Where a bundle keeps its libraries. Unlike DT_RUNPATH, DT_RPATH also serves what they load in turn.
set(CMAKE_BUILD_RPATH $ORIGIN/../lib $ORIGIN/../../lib)
add_link_options(LINKER:--disable-new-dtags)

find_program(BLOCKGEMM_CCACHE ccache)
if(BLOCKGEMM_CCACHE)
  # With paths relative to the checkout, every checkout hits the same cache entries.
  foreach(language C CXX CUDA)
    set(CMAKE_${language}_COMPILER_LAUNCHER
      env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${BLOCKGEMM_CCACHE})
  endforeach()
endif()

include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=mold BLOCKGEMM_MOLD)
if(BLOCKGEMM_MOLD)
  add_link_options(-fuse-ld=mold)
endif()

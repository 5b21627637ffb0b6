# Assembles an importable package in python/ of the build folder: links to the sources, and the
# native piece where Python's headers are installed. pip builds the same through setup.py.

set(package ${PROJECT_BINARY_DIR}/python/blockgemm)
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS src/blockgemm/*.py* src/blockgemm/py.typed src/blockgemm/v1
  src/blockgemm/_modules src/blockgemm/_operators src/blockgemm/_transport src/blockgemm/_vllm)
foreach(entry ${entries})
  cmake_path(GET entry FILENAME name)
  file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
endforeach()

# The entry point of pyproject.toml, so that vLLM finds the plugin on PYTHONPATH too.
set(metadata ${package}-${PROJECT_VERSION}.dist-info)
file(WRITE ${metadata}/METADATA
  "Metadata-Version: 2.1\nName: blockgemm\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt
  "[vllm.general_plugins]\nblockgemm = blockgemm._vllm:register\n")

find_package(Python3 3.11 COMPONENTS Interpreter Development.Module)
if(Python3_FOUND)
  Python3_add_library(blockgemm_python MODULE
    native/binding.cc native/hook.cc native/module.cc native/placement.cc)
  target_link_libraries(blockgemm_python PRIVATE blockgemm_core)
  set_target_properties(blockgemm_python PROPERTIES
    OUTPUT_NAME _core SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package})

  # It holds the kernels, so only this build makes it. Its own CUDA runtime stays hidden from torch's.
  Python3_add_library(blockgemm_python_mapped MODULE
    mapped/hooked_call.cc mapped/module.cc mapped/ordered.cc)
  target_link_libraries(blockgemm_python_mapped PRIVATE blockgemm_mapped)
  target_link_options(blockgemm_python_mapped PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(blockgemm_python_mapped PROPERTIES
    OUTPUT_NAME _mapped SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package})
endif()

# The target `bundle` lays out dist/blockgemm from those of these programs that the build has.

set(bundled_targets)
set(bundled_paths)
foreach(path
    blockgemm-server blockgemm blockgemm-bench blockgemm-echo tests/conformance tests/library_test)
  cmake_path(GET path FILENAME target)
  if(TARGET ${target})
    list(APPEND bundled_targets ${target})
    list(APPEND bundled_paths ${path})
  endif()
endforeach()

add_custom_target(bundle
  COMMAND deploy/bundle/stage.sh ${PROJECT_BINARY_DIR} dist/blockgemm ${bundled_paths}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  VERBATIM)
add_dependencies(bundle ${bundled_targets})
if(TARGET blockgemm_python)
  add_dependencies(bundle blockgemm_python)
endif()

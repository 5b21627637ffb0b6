# What `cmake --install` puts in place: the programs, and the package that find_package(blockgemm)
# loads. Each is a component of its own, so that only what is installed has to be built.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/blockgemm)
# Headers include one another from the repository's root, so they get a root of their own.
set(header_root ${CMAKE_INSTALL_INCLUDEDIR}/blockgemm)

# Exports blockgemm_NAME as blockgemm::NAME, with the private libraries that it must be linked with.
function(install_library name)
  cmake_parse_arguments(PARSE_ARGV 1 library "" "" "HEADERS;PRIVATE_LIBRARIES")
  set_target_properties(blockgemm_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(blockgemm_${name} INTERFACE $<INSTALL_INTERFACE:cxx_std_20>)
  install(TARGETS blockgemm_${name} ${library_PRIVATE_LIBRARIES} EXPORT ${name} COMPONENT ${name}
    INCLUDES DESTINATION ${header_root})
  install(EXPORT ${name} NAMESPACE blockgemm:: DESTINATION ${package_directory} COMPONENT ${name})
  install(FILES ${PROJECT_BINARY_DIR}/blockgemm-config.cmake
    ${PROJECT_BINARY_DIR}/blockgemm-config-version.cmake
    DESTINATION ${package_directory} COMPONENT ${name})
  foreach(header IN LISTS library_HEADERS)
    cmake_path(GET header PARENT_PATH directory)
    install(FILES ${header} DESTINATION ${header_root}/${directory} COMPONENT ${name})
  endforeach()
endfunction()

configure_file(cmake/blockgemm-config.cmake.in blockgemm-config.cmake @ONLY)
write_basic_package_version_file(blockgemm-config-version.cmake COMPATIBILITY SameMinorVersion)

set(vocabulary
  kernels/activation.h kernels/call.h kernels/ffn.h kernels/weight.h
  kernels/formats/layout.h kernels/formats/types.h)
install_library(kernels
  HEADERS ${vocabulary} kernels/backend.h kernels/source.h kernels/tactics.h kernels/tuning.h
    kernels/formats/names.h)
if(BLOCKGEMM_CUDA)
  install(FILES kernels/gpu/gemm.h DESTINATION ${header_root}/kernels/gpu COMPONENT kernels)
endif()
install_library(client
  HEADERS ${vocabulary} client/cpp/client.h proto/messages.h proto/process.h
  PRIVATE_LIBRARIES blockgemm_proto)

install(TARGETS blockgemm-server blockgemm blockgemm-bench COMPONENT programs)

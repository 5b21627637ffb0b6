# The GPU back end compiled as plain C++, once for each vendor, against the headers in include/.

find_package(Boost CONFIG REQUIRED COMPONENTS context)

add_library(blockgemm_lanes STATIC backend.cc machine.cc runtime.cc)
target_include_directories(blockgemm_lanes PRIVATE include)
target_link_libraries(blockgemm_lanes PUBLIC blockgemm_kernels PRIVATE Boost::context)

foreach(vendor cuda hip)
  set(target blockgemm_${vendor}_lanes)
  add_library(${target} OBJECT)
  blockgemm_add_gpu_backend(${target} CXX ${vendor} gfx942 gfx950)
  # Each copy gets a namespace of its own, apart from the other and from a real back end.
  target_compile_definitions(${target} PRIVATE gpu=${vendor}_lanes)
  target_include_directories(${target} BEFORE PRIVATE include ../cross/hip_on_cuda)
  target_compile_options(${target} PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas -Wno-psabi
    -Wno-unused-but-set-variable)
  target_link_libraries(${target} PRIVATE blockgemm_kernels)
  target_sources(blockgemm_lanes PRIVATE $<TARGET_OBJECTS:${target}>)
endforeach()
target_compile_definitions(blockgemm_hip_lanes PRIVATE __HIP__)

add_executable(lane_conformance main.cc)
target_link_libraries(lane_conformance PRIVATE blockgemm_conformance blockgemm_lanes)
set_target_properties(lane_conformance PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin/tests)

set(small_tests Small.* Shapes.SmallerThanABlock)
list(JOIN small_tests : filter)
foreach(gpu sm_89 gfx942)
  add_test(NAME lanes_${gpu} COMMAND lane_conformance ${gpu} --gtest_filter=${filter})
  set_tests_properties(lanes_${gpu} PROPERTIES TIMEOUT 600)
endforeach()

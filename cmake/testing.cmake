enable_testing()
find_package(GTest CONFIG REQUIRED)

# blockgemm_add_test(NAME SOURCES ... LIBRARIES ...) builds bin/tests/NAME and registers it with
# CTest. GoogleTest's main is used unless the sources have their own.
function(blockgemm_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE ${test_LIBRARIES} GTest::gmock GTest::gtest_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin/tests)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

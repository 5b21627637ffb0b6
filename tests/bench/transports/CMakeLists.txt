add_executable(blockgemm-echo echo.cc)
target_link_libraries(blockgemm-echo PRIVATE blockgemm_proto)

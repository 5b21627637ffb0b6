blockgemm_add_test(store_test SOURCES store_test.cc LIBRARIES blockgemm_test_server)
target_compile_options(store_test PRIVATE -O0)

# Packing and planning are host code, so these need no GPU.
blockgemm_add_test(gpu_host_test SOURCES pack_test.cc plan_test.cc LIBRARIES blockgemm_test_support)

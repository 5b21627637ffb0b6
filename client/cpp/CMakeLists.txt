add_library(blockgemm_client STATIC calls.cc client.cc credentials.cc fingerprint.cc
  local_upload.cc models.cc replicas.cc replicated.cc rpc.cc shared_region.cc spread.cc
  $<TARGET_OBJECTS:blockgemm_core>)
target_link_libraries(blockgemm_client
  PUBLIC absl::inlined_vector absl::span absl::status absl::statusor absl::synchronization absl::time
  PRIVATE blockgemm_proto absl::flat_hash_map OpenSSL::SSL ${NGHTTP2_LIBRARY})

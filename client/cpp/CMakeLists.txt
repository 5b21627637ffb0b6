add_library(blockgemm_client STATIC addresses.cc client.cc connection.cc credentials.cc
  region_channel.cc replicas.cc replicated.cc rpc.cc shared_region.cc)
target_link_libraries(blockgemm_client
  PUBLIC absl::inlined_vector absl::span absl::status absl::statusor absl::synchronization absl::time
  PRIVATE blockgemm_proto absl::flat_hash_map)

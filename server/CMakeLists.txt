add_library(blockgemm_server STATIC
  engine/engine.cc
  engine/launcher.cc
  engine/planner.cc
  engine/scheduler.cc
  engine/tuner.cc
  engine/validate.cc
  metrics/metrics.cc
  rpc/calls.cc
  rpc/front.cc
  rpc/service.cc
  rpc/staging.cc
  server.cc
  shm/front.cc
  shm/poller.cc
  shm/region.cc
  store/entry.cc
  store/file.cc
  store/header.cc
  store/store.cc
  weights/checks.cc
  weights/ledger.cc
  weights/reaper.cc
  weights/recovery.cc
  weights/registry.cc
  weights/upload.cc
  weights/version.cc)
target_link_libraries(blockgemm_server
  PUBLIC blockgemm_kernels blockgemm_version absl::btree absl::flat_hash_map absl::str_format
  PRIVATE nlohmann_json::nlohmann_json blockgemm_proto gRPC::grpc++_reflection prometheus-cpp::pull OpenSSL::Crypto)

add_executable(blockgemm-server main.cc)
target_link_libraries(blockgemm-server PRIVATE blockgemm_server CLI11::CLI11 spdlog::spdlog)

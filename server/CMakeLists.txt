add_library(blockgemm_server STATIC
  engine/engine.cc
  engine/launcher.cc
  engine/planner.cc
  engine/scheduler.cc
  engine/tuner.cc
  engine/validate.cc
  engine/validate_ffn.cc
  engine/watchdog.cc
  fronts/counts.cc
  fronts/inference/codec.cc
  fronts/inference/service.cc
  fronts/mapped/caller.cc
  fronts/mapped/front.cc
  fronts/mapped/tally_reader.cc
  fronts/rpc/address.cc
  fronts/rpc/call_threads.cc
  fronts/rpc/calls/codec.cc
  fronts/rpc/calls/dispatcher.cc
  fronts/rpc/calls/gemm_codec.cc
  fronts/rpc/calls/handlers.cc
  fronts/rpc/calls/intake.cc
  fronts/rpc/calls/staging.cc
  fronts/rpc/front.cc
  fronts/rpc/gate.cc
  fronts/rpc/listener.cc
  fronts/rpc/rpc.cc
  fronts/rpc/security.cc
  fronts/rpc/service.cc
  fronts/rpc/standard/health.cc
  fronts/rpc/standard/reflection.cc
  fronts/rpc/tls.cc
  fronts/rpc/tokens.cc
  fronts/rpc/turn.cc
  fronts/rpc/weights/local_uploads.cc
  fronts/rpc/weights/models.cc
  fronts/rpc/weights/uploads.cc
  fronts/rpc/workers.cc
  fronts/shm/front.cc
  fronts/shm/poller.cc
  fronts/shm/region.cc
  log.cc
  metrics/endpoint.cc
  metrics/meter.cc
  metrics/metrics.cc
  metrics/roofline.cc
  metrics/shape.cc
  process/flags.cc
  process/heap.cc
  process/memory.cc
  process/program.cc
  process/signals.cc
  server.cc
  store/entry.cc
  store/header.cc
  store/manifest.cc
  store/store.cc
  ${PROJECT_SOURCE_DIR}/proto/wire/mapping.cc
  weights/catalog.cc
  weights/catalog_models.cc
  weights/checks.cc
  weights/holds.cc
  weights/ledger.cc
  weights/reaper.cc
  weights/recovery.cc
  weights/registry.cc
  weights/update.cc
  weights/upload.cc
  weights/upload_memory.cc
  weights/version.cc)
target_link_libraries(blockgemm_server
  PUBLIC blockgemm_kernels blockgemm_version absl::btree absl::flat_hash_map absl::str_format
  PRIVATE blockgemm_proto CLI11::CLI11
    nlohmann_json::nlohmann_json OpenSSL::Crypto prometheus-cpp::core spdlog::spdlog)
foreach(name inference/inference rpc/standard/health rpc/standard/reflection)
  set(stem server/fronts/${name})
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${generated})
  add_custom_command(
    OUTPUT ${generated}/${stem}.pb.h ${generated}/${stem}.pb.cc
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${generated}
      ${PROJECT_SOURCE_DIR}/${stem}.proto
    DEPENDS ${PROJECT_SOURCE_DIR}/${stem}.proto
    VERBATIM)
  target_sources(blockgemm_server PRIVATE ${generated}/${stem}.pb.cc)
endforeach()
target_include_directories(blockgemm_server SYSTEM PUBLIC ${generated})
# A gRPC of 1.66 or later logs through Abseil, as does its protobuf.
if(gRPC_VERSION VERSION_GREATER_EQUAL 1.66)
  set_property(SOURCE log.cc APPEND PROPERTY COMPILE_DEFINITIONS BLOCKGEMM_ABSL_LOG)
  target_link_libraries(blockgemm_server
    PRIVATE absl::log_globals absl::log_initialize absl::log_sink absl::log_sink_registry)
endif()

add_executable(blockgemm-server process/main.cc)
target_link_libraries(blockgemm-server PRIVATE blockgemm_server)

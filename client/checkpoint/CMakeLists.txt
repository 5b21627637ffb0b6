# Reads model files and plans their upload, for `blockgemm load`.

add_library(blockgemm_checkpoint STATIC
  checkpoint.cc config.cc conventions.cc dense_layers.cc errors.cc fuse.cc gguf.cc json.cc
  mapped_file.cc npy.cc pattern.cc plan.cc quantized_layers.cc safetensors.cc tensor.cc upload.cc)
target_link_libraries(blockgemm_checkpoint
  PUBLIC blockgemm_client blockgemm_kernels absl::str_format
  PRIVATE absl::cleanup nlohmann_json::nlohmann_json)

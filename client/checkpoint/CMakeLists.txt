# Reads model files and plans their upload, for `blockgemm load`. readers/ knows the containers,
# producers/ the conventions of the libraries that write them, and the rest turns both into layers.

add_library(blockgemm_checkpoint STATIC
  readers/checkpoint.cc readers/errors.cc readers/gguf.cc readers/json.cc readers/mapped_file.cc
  readers/npy.cc readers/safetensors.cc readers/settings.cc readers/tensor.cc
  producers/config.cc producers/pattern.cc producers/producer.cc producers/read_config.cc
  producers/auto_round.cc producers/compressed_tensors.cc producers/deepseek.cc producers/fbgemm.cc
  producers/foreign.cc producers/gguf.cc producers/gpt_oss.cc producers/gptq_awq.cc
  producers/mistral.cc producers/modelopt.cc producers/quark.cc producers/torchao.cc
  axes.cc dense_layers.cc fuse.cc int4_layers.cc packed_int4.cc plan.cc quantized_layers.cc
  scales.cc select.cc source.cc upload.cc)
target_link_libraries(blockgemm_checkpoint
  PUBLIC blockgemm_client blockgemm_kernels absl::str_format
  PRIVATE absl::flat_hash_set nlohmann_json::nlohmann_json PkgConfig::PCRE2)

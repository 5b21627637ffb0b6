"""The wire contract, generated from proto/blockgemm/v1/blockgemm.proto by `make stubs`."""

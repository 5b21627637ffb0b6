# The readers on hostile bytes. tests/client/cli covers whole checkpoints, through the command.
blockgemm_add_test(checkpoint_test SOURCES readers_test.cc LIBRARIES blockgemm_checkpoint)

"""How calls and uploads reach a server: connections, replicas, streams and shared memory."""

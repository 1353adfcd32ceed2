"""The replay buffer: its index, its shards, and their gRPC server and clients."""

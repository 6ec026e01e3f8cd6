"""The front of `shardwright train`: it resolves settings, prepares files and starts the ranks."""

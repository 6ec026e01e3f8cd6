"""Shardwright: fully sharded data-parallel training on a C++ engine."""

__version__ = "0.1.0"

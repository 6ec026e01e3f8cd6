"""Turns data files into a cached token file. docs/data.md describes the rows and the format."""

from shardwright.data.options import DataOptions
from shardwright.data.pipeline import prepare
from shardwright.data.token_file import Counts, TokenFile

__all__ = ["Counts", "DataOptions", "TokenFile", "prepare"]

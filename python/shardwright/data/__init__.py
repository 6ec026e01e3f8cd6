"""Turns data files into a cached token file. docs/data.md is the manual."""

from shardwright.data.options import DataOptions
from shardwright.data.pipeline import prepare
from shardwright.data.token_file import Counts, Share, TokenFile

__all__ = ["Counts", "DataOptions", "Share", "TokenFile", "prepare"]

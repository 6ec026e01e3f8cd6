"""The compiled extension, loaded only once it is known to fit the installed torch."""

import torch  # noqa: F401  (loads the libraries that the extension links to)

from shardwright import _native

_native.check_installed_torch()

import shardwright._C as native  # noqa: E402

__all__ = ["native"]

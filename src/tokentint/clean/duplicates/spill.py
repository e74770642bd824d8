"""Room for arrays that may not fit in memory."""

import os
import tempfile
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokentint.errors import StoreError

_IN_MEMORY = 2**26


class Spill:
    """An array that grows at its end. Beyond 64 MB it moves to a temporary file, which has no name."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, values: NDArray[Any]) -> int:
        """Says where the values start."""
        start = self._file.seek(0, os.SEEK_END)
        unwritten = np.ascontiguousarray(values, self._dtype).ravel().view(np.uint8).data
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as error:
            raise StoreError(
                f"Finding near-duplicates needs room in {tempfile.gettempdir()}: {error.strerror or error}.\n"
                "Make room there, or name another folder in the TMPDIR variable.",
                code="no_temporary_room",
            ) from error
        return start // self._dtype.itemsize

    def read(self, start: int, end: int) -> NDArray[Any]:
        self._file.seek(start * self._dtype.itemsize)
        return np.frombuffer(self._file.read((end - start) * self._dtype.itemsize), self._dtype)

"""Atomic file writes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

PathOrFile = str | os.PathLike[str] | BinaryIO


@contextmanager
def write_atomically(path: PathOrFile) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` after it is written and synced to disk.

    An open file, a pipe or a device cannot be replaced, and is written directly.
    """
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as file:
            yield file
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: directory {target.parent} does not exist.")
    temporary_path = target.with_name(f".jaxsvm-{uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def open_source(path: PathOrFile) -> AbstractContextManager[BinaryIO]:
    """Open a path for reading, or wrap an open binary file without closing it."""
    return open(path, "rb") if isinstance(path, str | os.PathLike) else nullcontext(path)

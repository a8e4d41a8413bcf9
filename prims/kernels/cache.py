"""Where generated kernels are kept on disk."""

import contextlib
import os
import tempfile
from pathlib import Path


def cache_directory() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("PRIMREFS_CACHE_DIR") or home / "primrefs")


def store(content: bytes, path: Path) -> None:
    """Atomically, so that processes may race. A read-only cache costs time, and nothing else."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(content)
        os.replace(partial.name, path)

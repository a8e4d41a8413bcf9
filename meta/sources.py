"""A fingerprint of our own code, for the keys of caches that hold what it compiled."""

import functools
import hashlib
from pathlib import Path

_COMPILED_FROM = ("meta", "prims", "refs", "compiler")


@functools.cache
def source_hash() -> str:
    root = Path(__file__).parent.parent
    files = sorted(path for layer in _COMPILED_FROM for path in (root / layer).rglob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()

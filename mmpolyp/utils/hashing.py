"""SHA-256 digests.

Stored files hold these digests as cache keys and checksums, so their values must not change.
"""

import hashlib
from pathlib import Path

from mmpolyp.utils.files import PathLike


def hash_bytes(data: bytes, length: int = 64) -> str:
    """Return the first ``length`` hexadecimal digits of the SHA-256 digest of ``data``."""
    return hashlib.sha256(data).hexdigest()[:length]


def hash_text(text: str, length: int = 64) -> str:
    """Hash ``text`` as UTF-8. Surrogates from undecodable file names are escaped."""
    return hash_bytes(text.encode(errors='backslashreplace'), length)


def hash_values(*values: object, length: int = 16) -> str:
    """Hash the ``repr`` of ``values``, which must be the same in every process."""
    return hash_text(repr(values), length)


def hash_file(path: PathLike) -> str:
    """Hash the whole content of a file."""
    return hash_bytes(Path(path).read_bytes())

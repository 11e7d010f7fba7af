"""Telling a generated module from one that has been edited since."""

import hashlib

LABEL = "# As generated, the lines above had the checksum "


def with_checksum(source: str) -> str:
    return f"{source}\n\n{LABEL}{hashlib.sha256(source.encode()).hexdigest()[:16]}\n"


def is_unedited(source: str) -> bool:
    """Line ends do not count, because a checkout may change them."""
    source = source.replace("\r\n", "\n")
    return with_checksum(source.rpartition(f"\n\n{LABEL}")[0]) == source

"""Windows Python's `sitecustomize` under Wine: it refuses what Windows would refuse, and Wine lets through."""

import os


def _no_symlink(source: object, link: object, *_: object, **__: object) -> None:
    """As for an account without Developer Mode. Wine 8 reports success, and makes nothing."""
    raise OSError(0, "A required privilege is not held by the client", source, 1314, link)


os.symlink = _no_symlink  # type: ignore[assignment]

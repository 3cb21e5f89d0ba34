"""Locates the per-user cache, which holds compiled kernels and Kafka's jars between runs."""

import os
from pathlib import Path


def get_user_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "poiformer"

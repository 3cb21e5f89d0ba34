"""Reads and writes a model's data files. They are content-addressed: each name holds the digest of the content."""

from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy
from xxhash import xxh3_64

from poiformer.model.manifest import create_corruption_error
from poiformer.model.tensor_codec import Tensors
from poiformer.utils.atomic_write import open_replacement

_READ_BLOCK_BYTES = 1 << 20
# By safetensors dtype, such as "F32", the NumPy dtype, such as "<f4".
_NUMPY_DTYPES = {f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8)}


def write_data_file(directory: Path, stem: str, suffix: str, content: bytes) -> str:
    """Write `content` to `<stem>-<digest><suffix>` in `directory`, and return that name."""
    name = f"{stem}-{xxh3_64(content).hexdigest()}{suffix}"
    with open_replacement(directory / name) as file:
        file.write(content)
    return name


def write_tensors(directory: Path, stem: str, tensors: Tensors) -> str:
    return write_data_file(directory, stem, ".safetensors", safetensors.numpy.save(tensors))


def read_tensors(path: Path) -> Tensors:
    return safetensors.numpy.load(path.read_bytes())


def map_tensors(path: Path) -> Tensors:
    """Memory-map a safetensors file, copy-on-write. The safetensors library does so only for torch.

    The file consists of the header's length in 8 bytes, the JSON header, and the data.
    """
    content = np.asarray(np.memmap(path, mode="c"))
    data_start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = msgspec.json.decode(content[8:data_start].tobytes())
    data = content[data_start:]
    return {
        name: data[slice(*entry["data_offsets"])].view(_NUMPY_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in header.items()
    }


def verify_data_file(path: Path, model_directory: Path) -> None:
    """Raise CorruptModelError unless `path` is intact. It is a file in `model_directory`, or a copy of one."""
    if not is_intact(path):
        raise create_corruption_error(model_directory, f"{path.name} is missing or does not match its digest")


def is_intact(path: Path) -> bool:
    return path.is_file() and f"-{_compute_file_digest(path)}." in path.name


def _compute_file_digest(path: Path) -> str:
    digest = xxh3_64()
    with path.open("rb") as file:
        while block := file.read(_READ_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()

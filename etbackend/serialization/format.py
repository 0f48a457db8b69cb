"""What the writer and the reader agree on, beyond the schema."""

import torch

from etbackend.serialization import graph_generated as fb

IDENTIFIER = b"ETBG"
VERSION = 3
"""The newest format version that this release writes and reads."""

FIRST_VERSION = 1
SINCE = {"etbackend.packed_linear.default": 2, "etbackend.packed_embedding.default": 2}
"""The operators that the first lacks. A blob has the lowest version that has all of its own."""
INTEGER_NODES_SINCE = 3

MAX_RANK = 16  # ExecuTorch's own limit.
MAX_NODES = 1 << 20
MAX_TENSOR_BYTES = 1 << 36

DTYPES: dict[int, torch.dtype] = {
    code: getattr(torch, name.lower().replace("float8", "float8_"))
    for name, code in vars(fb.DType).items()
    if not name.startswith("_")
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)

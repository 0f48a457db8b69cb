"""Integer chips: their schemes, their arithmetic, and a quantizer from their declarations."""

from etbackend._ir.integers import Quantization
from etbackend.backend.schemes import (
    DYNAMIC_INT4,
    DYNAMIC_INT8,
    DYNAMIC_INTX,
    INT8,
    INT8_INT4,
    INT8_PER_TENSOR,
    INT8_SYMMETRIC,
    INT16,
    INT16_INT4,
    INT16_INT4_BLOCKS,
    RESCALE,
    TABLE,
    UINT8,
    WEIGHT_INT4,
    WEIGHT_INT8,
    WEIGHT_INTX,
    Integers,
    Scheme,
)
from etbackend.edges import Edges
from etbackend.quantization.arithmetic import (
    activation_bounds,
    fixed_point,
    interpolate,
    interpolated_table,
    lookup_table,
    rescale,
)
from etbackend.quantization.edges import edges_of, with_integer_io
from etbackend.quantization.packing import pack, unpack
from etbackend.quantization.pipeline import quantize
from etbackend.quantization.quantizer import Quantizer

__all__ = [
    "DYNAMIC_INT4",
    "DYNAMIC_INT8",
    "DYNAMIC_INTX",
    "INT8",
    "INT8_INT4",
    "INT8_PER_TENSOR",
    "INT8_SYMMETRIC",
    "INT16",
    "INT16_INT4",
    "INT16_INT4_BLOCKS",
    "RESCALE",
    "TABLE",
    "UINT8",
    "WEIGHT_INT4",
    "WEIGHT_INT8",
    "WEIGHT_INTX",
    "Edges",
    "Integers",
    "Quantization",
    "Quantizer",
    "Scheme",
    "activation_bounds",
    "edges_of",
    "fixed_point",
    "interpolate",
    "interpolated_table",
    "lookup_table",
    "pack",
    "quantize",
    "rescale",
    "unpack",
    "with_integer_io",
]

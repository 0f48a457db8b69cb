"""etbackend/arithmetic.h gives the integers of its Python twins."""

import ctypes

import torch

from etbackend.quantization import interpolate, rescale
from etbackend.runtime import build, native

SOURCE = """
#include "etbackend/arithmetic.h"
extern "C" int64_t rescale(int64_t sum, int32_t by, int shift) {
  return etbackend::rescale(sum, by, shift);
}
extern "C" int interpolate(const int16_t* table, int integer) {
  return etbackend::interpolate([&](int number) { return table[number]; }, integer);
}
"""


def test_it_agrees_with_python(tmp_path):
    (tmp_path / "twins.cpp").write_text(SOURCE)
    library = ctypes.CDLL(build.shared_library("twins", [tmp_path / "twins.cpp"], (), [native.SDK]))
    library.rescale.restype = ctypes.c_int64

    count = 20_000
    sums = torch.randint(-(2**48), 2**48, [count]) >> torch.randint(49, [count])
    multipliers, shifts = torch.randint(1 - 2**31, 2**31, [count]), torch.randint(1, 63, [count])
    multipliers[::2] = 2**30  # These make ties.
    want = rescale(sums, multipliers, shifts)
    fits = sums.double().abs() * multipliers.abs() < 2.0**60
    rows = zip(sums.tolist(), multipliers.tolist(), shifts.tolist(), strict=True)
    got = torch.tensor([library.rescale(ctypes.c_int64(x), by, shift) for x, by, shift in rows])
    fits |= shifts >= 31
    assert fits.sum() > count / 2 and torch.equal(got[fits], want[fits])

    table, integers = torch.randint(-(2**15), 2**15, [513]).short(), torch.arange(-(2**15), 2**15)
    got = [library.interpolate(ctypes.c_void_p(table.data_ptr()), x) for x in integers.tolist()]
    assert got == interpolate(table, integers).tolist()

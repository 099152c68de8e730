"""A CPU's convolution asks for its input as if to write to it, which makes a lazy copy a real one."""

import torch
from torch import nn

import ckconf
from benchmarks.measuring import peak_bytes


def test_a_region_inside_another_holds_no_copy_of_a_convolutions_input():
    def held(rules):
        part = nn.Sequential(nn.Conv2d(16, 16, 1), nn.Tanh())
        model, x = nn.Sequential(nn.Sequential(part, nn.Tanh())), torch.randn(8, 16, 64, 64)
        ckconf.apply(model, {"rules": rules})
        for _ in range(2):
            model(x.clone()).sum().backward()
        mark = 100 * x.nbytes
        peak = peak_bytes(lambda: (model(x.clone()), torch.empty(mark, dtype=torch.uint8)))
        return round((peak - mark) / x.nbytes)

    outer = {"outer": {"match": {"name": "0"}, "mode": "full", "nested": True}}
    inner = {"inner": {"match": {"name": r"0\.0"}, "mode": "full"}}
    assert held(outer | inner) == held(outer) == 2  # the input and the output

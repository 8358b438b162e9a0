"""Compiles the kernels that read codes for cards that need not be there, and prints what they use.

It runs in a process of its own, in which Triton does not interpret.
"""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget

from snugfit.kernels import direct_triton, grouped_triton, tile_triton
from snugfit.kernels.formats import weight_format
from snugfit.kernels.matmul import LoRAWeights


class Driver:
    capability = 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def build(kernel, grid):
    def report(*args, **kwargs):
        built = kernel.run(*args, grid=grid, warmup=True, **kwargs)
        print(json.dumps({"shared": built.metadata.shared, "ptx": built.asm["ptx"]}))

    return report


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


driver = Driver()
triton.runtime.driver.set_active(driver)
triton.runtime.jit.KernelInterface.__getitem__ = build
tile_triton.is_hopper = lambda device: driver.capability == 90
tile_triton.shared_memory = lambda device: (227 if driver.capability == 90 else 99) << 10

stored = weight_format("nf4").pack(zeros(128, 512), 512)
update = LoRAWeights(zeros(16, 512), zeros(128, 16), 2.0)
ends = torch.zeros(2, dtype=torch.int32)
for capability in (90, 86):
    driver.capability = capability
    direct_triton.multiply(zeros(64, 512), "nf4", [stored], [update], zeros(1, 64, 128))
    grouped_triton.multiply(zeros(512, 512), [zeros(2, 128, 512)], ends, zeros(512, 128))

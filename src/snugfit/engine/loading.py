"""Filling a skeleton with weights: only this rank's slices, quantised as they arrive."""

from collections.abc import Callable

import torch
from torch import Tensor

from snugfit.engine.sharding import fill, local_region
from snugfit.kernels.quantised import quantise
from snugfit.models.backbone import Backbone
from snugfit.models.linear import LoRALinear
from snugfit.models.weights import Region, Weights
from snugfit.planner.storage import CODES_PER_BYTE, group_size


def load_weights(
    backbone: Backbone, weights: Weights, device: torch.device, after_block: Callable[[int], None]
) -> None:
    """`after_block` may send a block away again, so the whole model need never be on the device."""
    names = {tensor: name for name, tensor in backbone.base_tensors().items()}

    def read(name: str, shape: torch.Size, region: Region) -> Tensor:
        if name in backbone.stored_transposed:
            return weights.read(name, torch.Size(shape[::-1]), region[::-1]).T
        return weights.read(name, shape, region)

    def load(tensor: Tensor) -> None:
        # Allocated before it is read: random weights are made on the device, and each would leave
        # a hole behind it that later tensors fill only in part.
        region = local_region(tensor)
        part = torch.empty([s.stop - s.start for s in region], dtype=tensor.dtype, device=device)
        fill(tensor, part.copy_(read(names.pop(tensor), tensor.shape, region)))

    def load_quantised(layer: LoRALinear, kind: str) -> None:
        rows, columns = local_region(layer.weight)
        columns = slice(columns.start * CODES_PER_BYTE[kind], columns.stop * CODES_PER_BYTE[kind])
        shape = torch.Size((layer.out_features, layer.in_features))
        weight = read(names.pop(layer.weight), shape, (rows, columns)).to(device, backbone.dtype)
        codes, scales = quantise(weight.contiguous(), kind, group_size(layer.in_features))
        del names[layer.scales]
        fill(layer.weight, codes)
        fill(layer.scales, scales)

    for index, block in enumerate(backbone.blocks):
        for layer in block.modules():
            if isinstance(layer, LoRALinear) and layer.quantisation is not None:
                load_quantised(layer, layer.quantisation)
        for parameter in block.parameters():
            if parameter in names:
                load(parameter)
        after_block(index)
    for tensor in list(names):
        load(tensor)
    # Moves the buffers, and lets FSDP2 pad its uneven shards before anyone aliases them.
    backbone.to(device)

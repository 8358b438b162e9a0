"""Filling a skeleton with this rank's share of the weights, one tensor at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snugfit.distributed import sharding
from snugfit.models.backbone import Backbone
from snugfit.models.conversions import swapped
from snugfit.models.linear import LoRALinear
from snugfit.models.tensor_files import Region
from snugfit.models.weights import Weights

_QUANTISED_AT_ONCE = 1 << 26


def load_weights(
    backbone: Backbone, weights: Weights, device: torch.device, after_block: Callable[[int], None]
) -> None:
    """Weights are quantised as they arrive, unless they are stored so.

    `after_block` may send a block away again, so the whole model need never be on the device.
    """
    names = {tensor: name for name, tensor in backbone.base_tensors().items()}

    def read(name: str, shape: Sequence[int], region: Region) -> Tensor:
        if name in backbone.stored_transposed:
            return weights.read(name, torch.Size(swapped(shape)), swapped(region)).mT
        return weights.read(name, torch.Size(shape), region)

    def allocate(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        sizes = [axis.stop - axis.start for axis in sharding.local_region(tensor)]
        return torch.empty(sizes, dtype=dtype, device=device)

    def load(tensor: Tensor) -> None:
        # Allocated before it is read: random weights are made on the device, and each would leave
        # a hole behind it that later tensors fill only in part.
        part, region = allocate(tensor, tensor.dtype), sharding.local_region(tensor)
        sharding.fill(tensor, part.copy_(read(names.pop(tensor), tensor.shape, region)))

    def quantise(layer: LoRALinear, shape: Sequence[int]) -> list[Tensor]:
        *rows, own = sharding.local_region(layer.weight)
        per_code = layer.in_features // layer.weight.shape[-1]
        columns, kept = slice(own.start * per_code, own.stop * per_code), [slice(None)] * 2
        if layer.format.scales_whole_rows:
            columns = slice(0, layer.in_features)
            kept = [sharding.local_region(tensor)[-1] for tensor in layer.stored()]
        weight = read(names[layer.weight], shape, (*rows, columns))
        step = max(1, _QUANTISED_AT_ONCE // weight.shape[1:].numel())
        parts: list[Tensor] = []
        for index, some in enumerate(weight.split(step)):
            packed = layer.format.pack(some.to(device, backbone.dtype), layer.in_features)
            parts = parts or [
                allocate(t, p.dtype) for t, p in zip(layer.stored(), packed, strict=True)
            ]
            for part, values, own_columns in zip(parts, packed, kept, strict=True):
                part[index * step :][:step] = values[..., own_columns]
        return parts

    def load_quantised(layer: LoRALinear) -> None:
        name, tensors = names[layer.weight], layer.stored()
        shape = torch.Size((*layer.weight.shape[:-1], layer.in_features))
        regions = [sharding.local_region(tensor) for tensor in tensors]
        if layer.format.name == weights.stored_format:
            codes = weights.read_codes(name, shape, regions, name in backbone.stored_transposed)
            parts = [
                allocate(t, own.dtype).copy_(own) for t, own in zip(tensors, codes, strict=True)
            ]
        else:
            parts = quantise(layer, shape)
        for tensor, part in zip(tensors, parts, strict=True):
            del names[tensor]
            sharding.fill(tensor, part)

    for index, block in enumerate(backbone.blocks):
        for layer in block.modules():
            if isinstance(layer, LoRALinear) and layer.format.name:
                load_quantised(layer)
        for parameter in block.parameters():
            if parameter in names:
                load(parameter)
        after_block(index)
    for tensor in list(names):
        load(tensor)
    # Moves the buffers, and lets FSDP2 pad its uneven shards before anyone aliases them.
    backbone.to(device)

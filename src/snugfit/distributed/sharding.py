"""Sharding a backbone's large matrices with FSDP2, in the layout that generation reads.

Attention-output and MLP-down matrices are split on dimension 1 where the heads or the width
divide, and all others on dimension 0. Vectors and adapters are small and stay whole on each rank.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from snugfit.models.backbone import Backbone
from snugfit.models.weights import Region


def shard(backbone: Backbone, mesh: DeviceMesh) -> None:
    styles = backbone.tensor_parallel_styles(mesh.size())
    rowwise = {p for linear in styles if styles[linear] == "rowwise" for p in linear.parameters()}
    sharded = backbone.large_matrices()
    # FSDP2 hangs its backward hook on the output, and warns that a view could lose it.
    backbone.register_forward_hook(lambda module, inputs, output: output.clone())
    for unit in (*backbone.blocks, backbone):
        fully_shard(
            unit,
            mesh=mesh,
            reshard_after_forward=True,
            shard_placement_fn=lambda parameter: Shard(1 if parameter in rowwise else 0),
            mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False),
            ignored_params={
                p for p in unit.parameters() if p not in sharded and not isinstance(p, DTensor)
            },
        )


def stream_shards(block: Any, device: torch.device, fetch: Callable[[], Any]) -> None:
    """Let a loaded block's shards leave the device. `fetch` is called ahead of each gather, and
    may return an event to wait for. FSDP2's own offload would send them back after every pass."""
    group = block._get_fsdp_state()._fsdp_param_group
    # FSDP2 pads uneven shards at each `to` and at its first pass, by when they may be away.
    block.to(device)
    for parameter in group.fsdp_params:
        parameter.reset_sharded_param = lambda: None
    gather = group.unshard

    def fetch_and_gather(*args: Any, **kwargs: Any) -> None:
        if (arrival := fetch()) is not None:
            arrival.wait(group.comm_ctx.all_gather_copy_in_stream)
        gather(*args, **kwargs)

    group.unshard = fetch_and_gather


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds, sharing its storage."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. Every rank of the team must ask."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local_region(tensor: Tensor) -> Region:
    """Where this rank's part lies in the whole."""
    region = [slice(0, size) for size in tensor.shape]
    if isinstance(tensor, DTensor):
        (placement,) = tensor.placements
        assert isinstance(placement, Shard)
        mesh = tensor.device_mesh
        region[placement.dim] = span(
            tensor.shape[placement.dim], mesh.get_local_rank(), mesh.size()
        )
    return tuple(region)


def span(size: int, index: int, parts: int) -> slice:
    """Part `index` as FSDP2 cuts it: the last parts may be short or empty."""
    step = -(-size // parts)
    return slice(min(size, index * step), min(size, (index + 1) * step))


def like(template: Tensor, part: Tensor) -> Tensor:
    """This rank's `part`, on whichever device, as a tensor that is sharded as `template` is.

    Its rows may be narrower than the template's, as those of a quantiser's scales are.
    """
    if not isinstance(template, DTensor):
        return part
    columns = template.shape[-1] * part.shape[-1] // local(template).shape[-1]
    entire = torch.empty((*template.shape[:-1], columns), device="meta")
    meta = TensorMeta(entire.shape, entire.stride(), part.dtype)
    # Not `from_local`, which would copy a part on the host to the mesh's device.
    spec = DTensorSpec(template.device_mesh, template.placements, meta)
    return DTensor(part, spec, requires_grad=False)


def fill(tensor: Tensor, part: Tensor) -> None:
    """Give a skeleton's tensor its value, in place so that tied weights stay tied."""
    value = like(tensor, part)
    if isinstance(tensor, nn.Parameter):
        value = nn.Parameter(value, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, value)

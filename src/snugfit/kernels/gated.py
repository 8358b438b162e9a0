"""A decode step's gate and up projections, with their activation, in one launch."""

import torch
from torch import Tensor


@torch.library.custom_op("snugfit::gated_matmul", mutates_args=[])
def gated_matmul(inputs: Tensor, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`ACTIVATIONS[activation](inputs @ gate.T) * (inputs @ up.T)`, for few rows."""
    from snugfit.kernels.gated_triton import multiply

    states = _empty_states(inputs, gate)
    multiply(inputs.contiguous(), gate.contiguous(), up.contiguous(), states, activation)
    return states


@gated_matmul.register_fake
def _empty_states(inputs: Tensor, gate: Tensor, *_: object) -> Tensor:
    return inputs.new_empty(inputs.shape[0], gate.shape[0])

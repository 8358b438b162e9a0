"""Attention within an image, in the kernel and both references, against a mask written out."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from snugfit.kernels.attention import padded_length
from snugfit.kernels.select import PORTABLE, select_kernels
from snugfit.models.attention import AttentionParams, TorchAttention, TritonAttention
from snugfit.models.multimodal import Multimodal
from snugfit.models.rows import PackedSequence, Tree
from snugfit.models.vision import Vision
from snugfit.models.vision.layout import with_images

pytest.importorskip("triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def on_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("window", "dim", "dtype"),
    [
        pytest.param(None, 16, torch.float16, marks=pytest.mark.slow),
        (40, 16, torch.float16),
        on_gpu(None, 256, torch.bfloat16),
        on_gpu(40, 256, torch.bfloat16),
    ],
)
def test_an_images_tokens_see_one_another_across_tiles(window, dim, dtype, seeing):
    vision = Vision(Multimodal(AutoConfig.from_pretrained(seeing("gemma3"))))
    vision.fixed_tokens, image = None, [vision.placeholder]
    first, second = vision.blank(150), vision.blank(45)
    tree = Tree(
        [3] * 7 + image * 150 + [3] * 3, [[3] * 20, [3] * 50 + image * 45 + [3]], (first, second)
    )
    trees = [Tree([3] * 5, [[3] * 9]), tree]
    row = PackedSequence.of(trees, padded_length(290))
    row = with_images(row, trees, vision, packed=True)

    index = np.arange(len(row.tokens))
    visible = (index <= index[:, None]) & (index[:, None] < row.visible_until)
    visible[21:171, 21:171] = visible[244:289, 244:289] = True
    visible &= row.depths[:, None] - row.depths < (window or len(index))
    torch.manual_seed(0)
    slopes, *states = torch.randn(4, 1, 1, len(index), dim, device=DEVICE).to(dtype)
    query, key, value = (each.requires_grad_().float() for each in states)
    scores = (query @ key.mT * 0.1).masked_fill(torch.tensor(~visible, device=DEVICE), -torch.inf)

    def with_gradients(output):
        return output, *torch.autograd.grad(output, states, slopes.to(output.dtype))

    expected = with_gradients(scores.softmax(-1) @ value)
    kernels = (each.row_attention for each in (PORTABLE, select_kernels(triton=True)))
    for attention in (
        TorchAttention(row, DEVICE),
        *(TritonAttention.of(k, row, DEVICE) for k in kernels),
    ):
        found = with_gradients(attention.attend(*states, AttentionParams(0.1, window, None)))
        for ours, theirs in zip(found, expected, strict=True):
            tolerance = 2e-3 if dtype == torch.float16 else 2e-2
            assert (ours.float() - theirs).norm() <= tolerance * theirs.float().norm()

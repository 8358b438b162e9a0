"""A trained head, with its logits kept or recomputed, against autograd on whole logits."""

import pytest
import torch
from torch.nn.functional import linear
from torch.utils.flop_counter import FlopCounterMode

from snugfit.kernels.logits import LogitTransform
from snugfit.kernels.select import PORTABLE
from snugfit.models.heads import ChunkedHead, Head

TOKENS, WIDTH, VOCABULARY = 9, 8, 300


@pytest.mark.parametrize(("chunk_tokens", "matmuls"), [(TOKENS - 1, 4), (TOKENS, 3)])
def test_a_single_chunk_saves_a_matmul_and_changes_no_gradient(chunk_tokens, matmuls):
    torch.manual_seed(0)
    shapes = (TOKENS, WIDTH), (VOCABULARY, WIDTH), VOCABULARY
    hidden, *layer = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    targets, slopes = torch.randint(VOCABULARY, (TOKENS,)), torch.randn(TOKENS)
    transform = LogitTransform(cap=3.0, temperature=0.7)
    whole = transform.apply(linear(*leaves)).log_softmax(1)[range(TOKENS), targets]
    expected = torch.autograd.grad(whole, leaves, slopes)

    with FlopCounterMode(display=False) as counter:
        ours = ChunkedHead(transform, chunk_tokens, PORTABLE).logprobs(
            hidden, targets, Head(*layer)
        )
        first = torch.autograd.grad(ours, leaves, slopes, retain_graph=True)
    assert counter.get_total_flops() == matmuls * 2 * TOKENS * WIDTH * VOCABULARY
    torch.testing.assert_close(ours, whole)
    torch.testing.assert_close(first, expected)
    torch.testing.assert_close(torch.autograd.grad(ours, leaves, slopes), expected)

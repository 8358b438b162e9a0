"""The output head, applied in chunks so that logits need not exist whole."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from snugfit.kernels.logits import LogitTransform
from snugfit.kernels.select import Kernels

_SPAN_MULTIPLE = 128  # keeps products over a span of the vocabulary on the fast, aligned kernels


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    ids: Tensor | None = None
    """Tokens for which an adapter has `rows` [ids, width] in place of the weight's."""
    rows: Tensor | None = None

    def row_logits(self, hidden: Tensor) -> Tensor | None:
        """[tokens, ids]"""
        if self.rows is None:
            return None
        return linear(hidden, self.rows, None if self.bias is None else self.bias[self.ids])

    def with_rows(self, logits: Tensor, row_logits: Tensor | None) -> Tensor:
        """Changes `logits` [tokens, vocabulary] in place."""
        if self.ids is None or row_logits is None:
            return logits
        return logits.index_copy_(1, self.ids, row_logits)


@dataclass(frozen=True)
class ChunkedHead:
    transform: LogitTransform
    chunk_tokens: int
    kernels: Kernels

    def logprobs(self, hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
        """The fp32 log-probability of each of `targets` [tokens], from `hidden` [tokens, width]."""
        row_logits = head.row_logits(hidden)
        if not torch.is_grad_enabled():
            return self._forward(hidden, targets, head, row_logits)[0]
        if head.weight.requires_grad:
            return _TrainedHead.apply(hidden, targets, head.weight, head.bias, self)
        return _FrozenHead.apply(hidden, row_logits, targets, head, self)

    def _forward(
        self,
        hidden: Tensor,
        targets: Tensor,
        head: Head,
        row_logits: Tensor | None = None,
        jacobian: Tensor | None = None,
        row_grads: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities and log-sum-exps.

        Fills `jacobian` with d logprob / d hidden, and `row_grads` with d logprob / d row_logits.
        """
        logprobs = torch.empty_like(targets, dtype=torch.float32)
        lse = torch.empty_like(logprobs)
        for start in range(0, len(hidden), self.chunk_tokens):
            chunk = slice(start, start + self.chunk_tokens)
            logits = linear(hidden[chunk], head.weight, head.bias)
            head.with_rows(logits, None if row_logits is None else row_logits[chunk])
            logprobs[chunk], lse[chunk] = self.kernels.target_logprobs(
                logits, targets[chunk], self.transform
            )
            if jacobian is not None:
                ones = torch.ones_like(logprobs[chunk])
                self.kernels.logprob_backward_(
                    logits, targets[chunk], lse[chunk], ones, self.transform
                )
                if row_grads is not None and head.ids is not None:
                    row_grads[chunk] = logits[:, head.ids]
                    logits.index_fill_(1, head.ids, 0)
                torch.mm(logits, head.weight, out=jacobian[chunk])
            del logits
        return logprobs, lse


class _FrozenHead(torch.autograd.Function):
    """A token's gradient is one vector times a number, so the vector is kept and not the logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        row_logits: Tensor | None,
        targets: Tensor,
        head: Head,
        chunked: ChunkedHead,
    ) -> Tensor:
        jacobian = torch.empty_like(hidden)
        row_grads = None if row_logits is None else torch.empty_like(row_logits)
        logprobs, _ = chunked._forward(hidden, targets, head, row_logits, jacobian, row_grads)
        ctx.save_for_backward(jacobian, row_grads)
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        jacobian, row_grads = ctx.saved_tensors
        hidden_grad = torch.mul(jacobian, grad[:, None], out=torch.empty_like(jacobian))
        row_grad = None if row_grads is None else (row_grads * grad[:, None]).to(row_grads)
        return hidden_grad, row_grad, None, None, None


class _TrainedHead(torch.autograd.Function):
    """Recomputes logits by spans of the vocabulary: each finishes its rows of the gradient.

    Those of a single chunk are kept instead, and become their own gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        targets: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: ChunkedHead,
    ) -> Tensor:
        ctx.head, ctx.has_logits = head, 0 < len(hidden) <= head.chunk_tokens
        logits = linear(hidden, weight, bias) if ctx.has_logits else None
        if logits is None:
            logprobs, lse = head._forward(hidden, targets, Head(weight, bias))
        else:
            logprobs, lse = head.kernels.target_logprobs(logits, targets, head.transform)
        ctx.save_for_backward(hidden, targets, weight, bias, lse, logits)
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets, weight, bias, lse, logits = ctx.saved_tensors
        head: ChunkedHead = ctx.head
        grad = grad.contiguous()
        if ctx.has_logits:
            ctx.has_logits, grads = False, logits.data  # a second backward pass recomputes them
            head.kernels.logprob_backward_(grads, targets, lse, grad, head.transform)
            bias_grad = None if bias is None else grads.sum(0)
            return grads @ weight, None, grads.T @ hidden, bias_grad, None

        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight)
        bias_grad = None if bias is None else torch.empty_like(bias)

        width = head.chunk_tokens * len(weight) // max(1, len(hidden))
        width = _SPAN_MULTIPLE * max(1, width // _SPAN_MULTIPLE)
        for start in range(0, len(weight), width):
            span = slice(start, start + width)
            grads = linear(hidden, weight[span], None if bias is None else bias[span])
            head.kernels.logprob_backward_(grads, targets - start, lse, grad, head.transform)
            hidden_grad += grads @ weight[span]
            torch.mm(grads.T, hidden, out=weight_grad[span])
            if bias_grad is not None:
                bias_grad[span] = grads.sum(0)
            del grads
        return hidden_grad.to(hidden.dtype), None, weight_grad, bias_grad, None

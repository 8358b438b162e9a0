"""Bytes of the tensors that one pass over one pack makes, counted from the model's widths."""

from dataclasses import dataclass
from functools import cached_property

from snugfit.kernels import ceil_div
from snugfit.kernels.attention import PORTABLE_TILE_TOKENS, key_gradient_copies
from snugfit.kernels.mlp import GATE_SPAN, GATE_TILE_WIDTH, padded_rank
from snugfit.planner.job import Role, TrunkSpec
from snugfit.planner.sizes import FP32, Sizes

# fp32 copies of a chunk of logits, or of a tile's scores, that plain PyTorch holds at one time.
_PLAIN_TEMPORARIES = 3


@dataclass(frozen=True)
class Pass:
    sizes: Sizes
    role: Role
    trunk: TrunkSpec
    tokens: int

    def inference(self) -> dict[str, float]:
        """The peak of a pass without gradients: inside a block, or inside the head."""
        in_block = {"activations": self.block_inference()}
        in_head = {"activations": self.tokens * self._ends, "head": self._head}
        return max(in_block, in_head, key=lambda parts: sum(parts.values()))

    def block_inference(self) -> float:
        shape, element = self.role.shape, self.sizes.element
        attention = 3 * shape.query_width + 4 * shape.kv_width
        mlp = self._mlp_inference / self.sizes.choices.mlp_chunks
        per_token = element * (4 * shape.hidden + max(attention, mlp)) + self._norm_temporaries
        return self.tokens * per_token + self._attention_tile + self._dequantised

    def training(self) -> dict[str, float]:
        """The peak of a forward and backward pass: at the head, or at some later moment."""
        sizes, shape, choices = self.sizes, self.role.shape, self.sizes.choices
        recomputed = sizes.recomputed(self.role)
        state = self.tokens * shape.hidden * sizes.element
        # Offloaded inputs leave and return one block ahead. The embeddings stay in any case.
        inputs = state * (min(recomputed, 2) if choices.offload_activations else recomputed)
        block = self.tokens * self._saved_per_token + self._saved_adapter
        kept = inputs + (shape.layers - recomputed) * block
        working = self._in_backward + self._dequantised

        block_grads = 0.0
        head_grads = embedding_grads = (
            min(self.role.replaced_weights, shape.embedding) * sizes.element
        )
        if self.trunk.trained:
            block_grads = shape.block_weights * sizes.element
            embedding_grads = shape.embedding * sizes.element
            head_grads = embedding_grads * self.trunk.language_head
        # A tied or sharded head's gradient waits for the embedding's.
        waiting = head_grads if shape.tied or choices.shards > 1 else 0.0
        # An adapter's own rows of the head need the head's input.
        ends = self.tokens * self._ends_with_gradient + state * (self.role.replaced_weights > 0)
        moments = [
            {"activations": kept + ends, "head": self._head, "gradients": head_grads},
            {"activations": kept + working, "gradients": waiting + block_grads},
            {"activations": 2 * state, "gradients": waiting + embedding_grads * (1 + shape.tied)},
        ]
        if recomputed:
            activations = inputs + block + working
            moments.append({"activations": activations, "gradients": waiting + block_grads})
        return max(moments, key=lambda parts: sum(parts.values()))

    @cached_property
    def _saved_per_token(self) -> float:
        """What one block keeps for its backward pass."""
        shape, choices, element = self.role.shape, self.sizes.choices, self.sizes.element
        attention = shape.hidden + 2 * shape.query_width + 2 * shape.kv_width
        mlp = shape.hidden + (self._mlp_saved if choices.mlp_chunks == 1 else 0)
        adapters = self.sizes.job.adapter_rank(self.role) * len(shape.linears)
        # A norm that is written out keeps its input in fp32, and for a trained scale its output.
        norm = element if choices.compile or shape.fused_norms else FP32 * (1 + self.trunk.trained)
        log_totals = FP32 * shape.heads
        return element * (attention + mlp + adapters) + norm * shape.norm_width + log_totals

    @cached_property
    def _saved_adapter(self) -> int:
        """A fused MLP keeps its adapter's matrices as it has stacked them."""
        shape = self.role.shape
        return self._fused_rank * 3 * (shape.hidden + shape.mlp_width) * self.sizes.element

    @cached_property
    def _mlp_saved(self) -> int:
        shape = self.role.shape
        if self._fused_rank:
            return shape.mlp_opening_width
        copies = 1 if self.sizes.choices.compile else 1 + shape.activation_temporaries
        return shape.mlp_opening_width + copies * shape.mlp_width

    @cached_property
    def _mlp_inference(self) -> int:
        shape = self.role.shape
        if not self.sizes.choices.compile:
            return self._mlp_saved + (shape.mlp_width if self._has_adapter else 0)
        if self._has_adapter:
            return 2 * shape.mlp_opening_width
        # The gate's kernel, which also runs with an adapter off, does not write over its input.
        fused = any(map(self.sizes.fuses_mlp, self.trunk.roles))
        return shape.mlp_opening_width + fused * shape.mlp_width

    @cached_property
    def _in_backward(self) -> float:
        """The gradients in flight inside one block: in its MLP, or later in its attention."""
        shape, chunks = self.role.shape, self.sizes.choices.mlp_chunks
        width = self.tokens * self.sizes.element
        mlp, freed = shape.mlp_opening_width + shape.mlp_width + self._gate_shares, self._mlp_saved
        if chunks > 1:
            mlp, freed = ceil_div(mlp + self._mlp_saved, chunks) + 2 * shape.hidden, 0
        attention = 3 * shape.query_width + 4 * shape.kv_width - freed
        if self.sizes.choices.tuned:
            attention += 2 * shape.kv_width * (key_gradient_copies(shape.heads, shape.kv_heads) - 1)
        fullest = max(width * mlp, width * attention + self._attention_tile)
        return fullest + width * 2 * shape.hidden + self.tokens * self._norm_temporaries

    @cached_property
    def _gate_shares(self) -> int:
        """The parts of the adapter's gradients that a fused MLP stores before it adds them."""
        width = self.role.shape.mlp_width
        shares = 2 * ceil_div(width, GATE_TILE_WIDTH) + 3 * ceil_div(width, GATE_SPAN)
        return self._fused_rank * shares

    @cached_property
    def _fused_rank(self) -> int:
        """Zero, unless the MLP runs as a whole with an adapter."""
        return padded_rank(self.sizes.job.adapter_rank(self.role)) * self.sizes.fuses_mlp(self.role)

    @cached_property
    def _has_adapter(self) -> bool:
        return self.sizes.job.adapter_rank(self.role) > 0

    @cached_property
    def _norm_temporaries(self) -> int:
        return 0 if self.sizes.choices.compile else 2 * FP32 * self.role.shape.hidden

    @cached_property
    def _ends(self) -> float:
        """The embeddings, the last block's output, and the final norm, which is never compiled."""
        return self.role.shape.hidden * (3 * self.sizes.element + 2 * FP32)

    @cached_property
    def _ends_with_gradient(self) -> float:
        return self._ends + self.role.shape.hidden * (self.sizes.element + 2 * FP32)

    @cached_property
    def _head(self) -> float:
        if self.role.head == "scalar":
            return 0.0
        choices = self.sizes.choices
        each = self.sizes.element + (0 if choices.tuned else _PLAIN_TEMPORARIES * FP32)
        return min(choices.head_tokens, self.tokens) * self.role.shape.vocabulary * each

    @cached_property
    def _attention_tile(self) -> float:
        if self.sizes.choices.tuned:
            return 0.0
        shape = self.role.shape
        queries = min(self.tokens, PORTABLE_TILE_TOKENS)
        keys = min(self.tokens, self.sizes.job.longest(self.role) + PORTABLE_TILE_TOKENS)
        if shape.softcap:
            return queries * keys * shape.heads * FP32 * (1 + _PLAIN_TEMPORARIES)
        return queries * keys * (shape.heads // shape.kv_heads) * (1 + FP32)

    @cached_property
    def _dequantised(self) -> float:
        if self.trunk.quantize is None:
            return 0.0
        largest = self.role.shape.largest_linear
        return largest * (self.sizes.element + (0 if self.sizes.choices.tuned else 2 * FP32))

"""Running together those projections of a block that read the same input, such as q, k and v."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from snugfit.kernels.products import adapted_products
from snugfit.kernels.select import Kernels
from snugfit.models.backbone import Backbone
from snugfit.models.parallel import opening_layers
from snugfit.models.projection import Projection
from snugfit.planner.storage import HIGHEST_FUSED_RANK


def bundle_projections(backbone: Backbone, kernels: Kernels) -> None:
    """Every unquantised projection joins a bundle, if only one of its own."""
    openers = opening_layers(backbone)
    groups: defaultdict[object, list[Projection]] = defaultdict(list)
    for name, projection in backbone.projections():
        if projection.quantisation is None:
            parent, _, own = name.rpartition(".")
            groups[parent, next((names for names in openers if own in names), own)] += [projection]
    for members in groups.values():
        bundle = Bundle(members, kernels)
        for place, member in enumerate(members):
            member.bundled = partial(bundle.output, place)


class Bundle:
    """The stock block still calls each member. The first call computes the outputs of all."""

    def __init__(self, members: Sequence[Projection], kernels: Kernels) -> None:
        self._members, self._decode_products = tuple(members), kernels.products
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}
        """By place: an input, and the output that the member has not yet asked for."""

    def output(self, place: int, inputs: Tensor) -> Tensor:
        if place not in self._waiting or self._waiting[place][0] is not inputs:
            for member, outputs in enumerate(self._outputs(inputs)):
                self._waiting[member] = (inputs, outputs)
        return self._waiting.pop(place)[1]

    def _outputs(self, inputs: Tensor) -> list[Tensor]:
        members, rows = self._members, inputs.flatten(0, -2)
        weights = [member.weight for member in members]
        updates = [member.active_update() for member in members]
        present = [update for update in updates if update is not None]
        if members[0].switch.decoding and all(len(u.down) <= HIGHEST_FUSED_RANK for u in present):
            products: Sequence[Tensor] = self._decode_products(rows, weights, updates)
        elif len(present) == len(members) and not weights[0].requires_grad:
            products = adapted_products(rows, weights, present)
        else:
            return [member.alone(inputs) for member in members]
        return [
            (product if member.bias is None else product + member.bias).view(*inputs.shape[:-1], -1)
            for member, product in zip(members, products, strict=True)
        ]

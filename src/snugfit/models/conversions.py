"""How a checkpoint's tensors become a model's and back, by transformers' own conversion mapping.

Most are only renamed. Some are transposed, fused or split, and experts are stored one by one:

    experts.0.gate_proj.weight [width, hidden] ─┐
    experts.0.up_proj.weight   [width, hidden] ─┴─ experts.gate_up_proj[0] [2 * width, hidden]
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    Interleave,
    MergeModulelist,
    PermuteForRope,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from snugfit.models.tensor_files import Region

Shapes = Mapping[str, tuple[int, ...]]
ReadStored = Callable[[str, Region], Tensor]

_BY_ROWS = (MergeModulelist, Concatenate, Chunk, Interleave, PermuteForRope)


class Conversion:
    """One stored tensor that is one of the model's, at most with its last two axes swapped."""

    def __init__(self, name: str, stored: str, shape: Sequence[int], transposed: bool) -> None:
        self.transposed = transposed
        self.stored = [stored]
        """The names in the files, in the order in which they are best written."""
        self.shapes: Shapes = {name: swapped(shape) if transposed else tuple(shape)}
        """Of the model's tensors that it makes."""

    def read(self, name: str, region: Region, read: ReadStored) -> Tensor:
        """`region` has every axis."""
        if self.transposed:
            return read(self.stored[0], swapped(region)).mT
        return read(self.stored[0], region)

    def revert(self, stored: str, tensors: Mapping[str, Tensor]) -> Tensor:
        """One stored tensor, from the model's."""
        (tensor,) = tensors.values()
        return tensor.mT if self.transposed else tensor


class Rearrangement(Conversion):
    """Stored tensors that are fused, split or permuted. Experts are converted one at a time."""

    def __init__(
        self,
        name: str,
        sources: Mapping[str, list[str]],
        converter: Any,
        model: Any,
        shapes: Shapes,
    ) -> None:
        """`sources` has the stored names for each of the converter's patterns."""
        self._name, self._converter, self._model = name, converter, model
        self.transposed = False
        first, *others = converter.operations
        self._stacks = (type(first), getattr(first, "dim", None)) == (MergeModulelist, 0) and all(
            type(other) is Concatenate and other.dim > 0 for other in others
        )
        patterns = [pattern for pattern in converter.source_patterns if pattern in sources]
        everything = [(pattern, stored) for pattern in patterns for stored in sources[pattern]]
        experts = zip(*(sources[pattern] for pattern in patterns), strict=True)
        self._pieces = (
            [list(zip(patterns, expert, strict=True)) for expert in experts]
            if self._stacks
            else [everything]
        )
        self._places = {
            stored: (index, place)
            for index, piece in enumerate(self._pieces)
            for place, (_, stored) in enumerate(piece)
        }
        self.stored, self._stored_shapes = list(self._places), shapes
        blanks = self._convert(everything, lambda one, _: torch.empty(shapes[one], device="meta"))
        self.shapes = {name: tuple(blank.shape) for name, blank in blanks.items()}

    def read(self, name: str, region: Region, read: ReadStored) -> Tensor:
        if not self._stacks:
            return self._convert(self._pieces[0], read)[name][region]
        pieces, within = self._pieces[region[0]], region[1:]
        like = self._convert((pieces or self._pieces)[0], read)[name][0][within]
        stack = like.new_empty(len(pieces), *like.shape)
        for index, piece in enumerate(pieces):
            stack[index] = self._convert(piece, read)[name][0][within]
        return stack

    def revert(self, stored: str, tensors: Mapping[str, Tensor]) -> Tensor:
        index, place = self._places[stored]
        match self._converter.operations:
            case [Concatenate(dim=dim)]:  # transformers would cut it into equal parts
                (joined,) = tensors.values()
                sizes = [self._stored_shapes[part][dim] for part in self.stored]
                return joined.split(sizes, dim)[place]
        reverse = self._converter.reverse_transform()
        for pattern, tensor in zip(reverse.source_patterns, tensors.values(), strict=True):
            part = tensor[index : index + 1] if self._stacks else tensor
            reverse.add_tensor(stored, stored, pattern, part)
        return list(self._run(reverse).values())[place]

    def _convert(self, piece: list[tuple[str, str]], read: ReadStored) -> dict[str, Tensor]:
        for pattern, stored in piece:
            self._converter.add_tensor(self._name, stored, pattern, read(stored, ()))
        return self._run(self._converter)

    def _run(self, converter: Any) -> dict[str, Tensor]:
        made = converter.convert(self._name, model=self._model, config=self._model.config)
        return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}


class NameMapping:
    """What transformers' loader would make of each stored name, for one stock model."""

    def __init__(self, model: Any) -> None:
        self._model, self.tensors = model, model.state_dict()
        mapping = get_model_conversion_mapping(model)
        self._renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        self._converters = [each for each in mapping if isinstance(each, WeightConverter)]

    def target(self, stored: str) -> tuple[str, str | None]:
        """The model's name for it, and the pattern of the converter that takes it, if one does."""
        where = self._model.base_model_prefix, self.tensors
        name, pattern = rename_source_key(stored, self._renamings, self._converters, *where)
        return (
            (stored, None)
            if name not in self.tensors and stored in self.tensors
            else (name, pattern)
        )

    def conversions(self, shapes: Shapes, wanted: Iterable[str]) -> Iterator[Conversion]:
        """Those that make the `wanted` tensors out of stored ones with these `shapes`."""
        groups: dict[str, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
        for stored in sorted(shapes, key=dot_natural_key):
            name, pattern = self.target(stored)
            groups[name][pattern].append(stored)
        for name in filter(groups.__contains__, wanted):
            try:
                yield self._conversion(name, groups[name], shapes)
            except (ValueError, RuntimeError) as error:
                raise ValueError(f"the tensors that make up {name} do not fit together") from error

    def row_targets(self, stored: str, may_transpose: bool) -> list[str]:
        """The model's tensors that a stored one goes into, if each of its rows stays whole."""
        name, pattern = self.target(stored)
        if pattern is None or name not in self.tensors:
            return [name]
        converter, last = self._converter(pattern), self.tensors[name].ndim - 1
        steps, (first, *others) = converter.operations, converter.target_patterns
        moves_rows = all(type(s) in _BY_ROWS and 0 <= getattr(s, "dim", 0) < last for s in steps)
        if moves_rows or (may_transpose and list(map(type, steps)) == [Transpose]):
            return [name, *(name.replace(first, other) for other in others)]
        return []

    def _converter(self, pattern: str) -> Any:
        return [each for each in self._converters if pattern in each.source_patterns][-1]

    def _conversion(self, name: str, sources: dict[Any, list[str]], shapes: Shapes) -> Conversion:
        if None in sources:
            return Conversion(name, sources[None][0], shapes[sources[None][0]], False)
        pattern, (stored, *_) = next(iter(sources.items()))
        converter = self._converter(pattern)
        shape = shapes[stored]
        match converter.operations:
            case [Transpose() as swap] if min(swap.dim0, swap.dim1) == len(shape) - 2:
                fits = swap.check_dims and shape == self.tensors[name].shape
                return Conversion(name, stored, shape, transposed=not fits)
        return Rearrangement(name, sources, converter, self._model, shapes)


def swapped(axes: Sequence[Any]) -> tuple[Any, ...]:
    """A shape or a region with its last two axes the other way round."""
    return (*axes[:-2], axes[-1], axes[-2])

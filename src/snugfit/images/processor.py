"""What one model makes of an image: the text that stands for it, and its tower's inputs."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import PIL.Image

from snugfit.errors import InputError, first_line
from snugfit.images.ahead import Prefetcher
from snugfit.images.files import ImageFile, Size
from snugfit.images.stock import Settings, stock_processor

if TYPE_CHECKING:
    from torch import Tensor

Inputs = Mapping[str, "Tensor"]
_Arrays = Mapping[str, np.ndarray]

_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_ONLY_SHAPES = {
    "do_rescale": False,
    "do_normalize": False,
    "resample": PIL.Image.Resampling.NEAREST,
}
_GEMMA_4_BUDGETS = (1120, 560, 280, 140, 70)
_SMALLEST_SIDE = 32


@dataclass(frozen=True, slots=True)
class Image:
    """An image in a sequence, as one model takes it. It holds no pixels.

    It stands for the next `tokens` of the model's placeholder ids, after those of earlier images.
    """

    tokens: int
    grid: tuple[int, int]
    """Its rows and columns of tokens. One row, unless the processor keeps the image's shape."""
    digest: bytes
    """Equal only where the inputs are."""
    load: Callable[[], Inputs] = field(repr=False, compare=False)

    def inputs(self) -> Inputs:
        """The stock processor's tensors for this image alone, on the host. They are shared."""
        return self.load()


class Measured(NamedTuple):
    """An image's file and its measures, as a row stores them."""

    file: ImageFile
    tokens: int
    grid: tuple[int, int]
    input_bytes: int


class _Scaling(NamedTuple):
    """The size that an image is given first, and the options that it is then processed with."""

    size: Size
    options: Mapping[str, Any]


class _Trial(NamedTuple):
    scaling: _Scaling
    text: str
    tokens: int
    grid: tuple[int, int]
    input_bytes: int


class ImageProcessor:
    """For the model `name`, whose whole config is `config`. Nothing loads before the first image.

    `settings` are None if the model has no processor files.
    """

    def __init__(
        self,
        name: str,
        config: Any,
        settings: Settings | None,
        tokenizer: Any,
        max_tokens: int | None = None,
    ) -> None:
        self._name, self._config, self._settings = name, config, settings
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        self.placeholder_id: int = getattr(config, "image_token_id", -1)
        self.identity = repr((config.model_type, self.placeholder_id, settings, max_tokens))
        """Changes with anything that could change an image's tokens or inputs."""
        self.chat_template: str | None = (settings or {}).get("chat_template")
        """The processor's own, if it has one beside the tokenizer's."""
        self._fitted = lru_cache(256)(self._fit)
        self._prefetcher = Prefetcher(lambda file: self._inputs(file.decoded()))

    @property
    def token(self) -> str:
        """What a chat template writes for an image."""
        return self._stock.image_token

    def text(self, size: Size) -> str:
        """What the stock processor puts in the place of `token`."""
        return self._fitted(size).text

    def measure(self, file: ImageFile) -> Measured:
        trial = self._fitted(file.size)
        return Measured(file, trial.tokens, trial.grid, trial.input_bytes)

    def image(self, measured: Measured) -> Image:
        digest = hashlib.sha256(self.identity.encode() + measured.file.digest).digest()[:16]
        load = partial(self._prefetcher.get, measured.file)
        return Image(measured.tokens, measured.grid, digest, load)

    def blank(self, size: Size) -> Image:
        """A black image of this size, which needs no file."""
        trial, digest = self._fitted(size), repr(size).encode()
        return Image(
            trial.tokens, trial.grid, digest, lambda: self._inputs(PIL.Image.new("RGB", size))
        )

    def expect(self, images: Iterable[Measured]) -> None:
        """Starts decoding these, in order, and forgets all others."""
        if expected := [(one.file, one.input_bytes) for one in images]:
            _ = self._stock  # so that the threads do not each load it
        self._prefetcher.expect(expected)

    @cached_property
    def _stock(self) -> Any:
        if self._settings is None:
            raise InputError(
                f"{self._name} has no image processor. Copy preprocessor_config.json and "
                "processor_config.json from the model that it was made from."
            )
        try:
            stock = stock_processor(self._config, self._settings, self._tokenizer)
            if not (stock.image_token and hasattr(self._config, "image_token_id")):
                raise ValueError("It has no token that stands for an image.")
        except Exception as error:  # each family's own code, which may raise anything
            raise self._refusal(error) from error
        return stock

    def _refusal(self, error: Exception) -> InputError:
        return InputError(
            f"images are not implemented for {self._name}, a {self._config.model_type} model: its "
            f"processor cannot be used here. {first_line(error)}"
        )

    def _inputs(self, image: PIL.Image.Image) -> Inputs:
        import torch  # here, since reading data needs none

        size, options = self._fitted(image.size).scaling if self._max_tokens else (image.size, {})
        arrays, _ = self._process(image.resize(size, PIL.Image.Resampling.BICUBIC), options)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _process(self, image: PIL.Image.Image, options: Mapping[str, Any]) -> tuple[_Arrays, str]:
        """In NumPy, since PyTorch's threads may hang in the forked workers that read data."""
        stock = self._stock
        output = stock(
            images=[[image]],
            text=[stock.image_token],
            images_kwargs=dict(options),
            return_tensors="np",
            return_text_replacement_offsets=True,
        )
        ((replaced,),) = output.pop("text_replacement_offsets")
        return {k: v for k, v in output.items() if k not in _OF_TEXT}, replaced["replacement"]

    def _fit(self, size: Size) -> _Trial:
        """The least scaling after which an image of this size is within the limit."""
        most = self._max_tokens or math.inf
        for scaling in self._scalings(size):
            if (trial := self._tried(scaling)).tokens <= most:
                return trial
        if side := self._token_side():
            # The processor rounds a side up, or has no budget as small. So the grid is ours.
            rows, columns = _grid_within(size, int(most))
            options = {**trial.scaling.options, "do_resize": False}
            return self._tried(_Scaling((columns * side, rows * side), options))
        raise InputError(
            f"{self._name} takes {trial.tokens} tokens for an image however small it is, so "
            f"--max-image-tokens cannot be {most}."
        )

    def _scalings(self, size: Size) -> Iterator[_Scaling]:
        """From the mildest. Where a processor has a limit of its own, that one is lowered."""
        own, most, side = self._stock.image_processor, self._max_tokens, self._token_side()
        if most and side and hasattr(own, "merge_size"):
            edges = ("shortest_edge", "longest_edge")
            yield _Scaling(size, {"size": {e: min(own.size[e], most * side**2) for e in edges}})
            return
        yield _Scaling(size, {})
        if side:
            budgets = (budget for budget in _GEMMA_4_BUDGETS if budget < own.max_soft_tokens)
            yield from (_Scaling(size, {"max_soft_tokens": budget}) for budget in budgets)
        while not side and min(size) > _SMALLEST_SIDE:
            size = size[0] * 3 // 4, size[1] * 3 // 4
            yield _Scaling(size, {})

    def _token_side(self) -> int | None:
        """The pixels along a token's side, for Qwen's and Gemma-4's grids."""
        own = self._stock.image_processor
        if not type(own).__name__.startswith(("Qwen2VL", "Gemma4")):
            return None
        return own.patch_size * (getattr(own, "merge_size", None) or own.pooling_kernel_size)

    def _tried(self, scaling: _Scaling) -> _Trial:
        """On a blank image, since no processor's shapes depend on the pixels."""
        own, blank = self._stock.image_processor, PIL.Image.new("RGB", scaling.size)
        try:
            inputs, text = self._process(blank, {**scaling.options, **_ONLY_SHAPES})
        except Exception as error:
            if not self._token_side():
                raise self._refusal(error) from error
            cause = f"the model's processor refuses an image of {blank.width} × {blank.height}"
            raise InputError(f"{cause}. {first_line(error)}") from error
        ids = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
        if not (tokens := ids.count(self.placeholder_id)):
            raise InputError(
                f"the tokenizer does not give the id {self.placeholder_id}, which stands for an "
                f"image in the config of {self._name}."
            )
        columns = tokens
        if "image_grid_thw" in inputs and hasattr(own, "merge_size"):
            columns = int(inputs["image_grid_thw"][0, 2]) // own.merge_size
        elif "image_position_ids" in inputs and hasattr(own, "pooling_kernel_size"):
            columns = (
                int(inputs["image_position_ids"][..., 0].max()) + 1
            ) // own.pooling_kernel_size
        input_bytes = 4 * sum(array.size for array in inputs.values())
        return _Trial(scaling, text, tokens, (tokens // columns, columns), input_bytes)


def _grid_within(size: Size, tokens: int) -> tuple[int, int]:
    """Rows and columns of at most so many tokens, in about the image's proportions."""
    width, height = size
    rows = min(max(1, math.isqrt(tokens * height // width)), tokens)
    return rows, min(max(1, math.isqrt(tokens * width // height)), tokens // rows)

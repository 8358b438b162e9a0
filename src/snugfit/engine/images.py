"""Encoding the images of a pass, each once."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from snugfit.images.processor import Image
from snugfit.models.backbone import Backbone
from snugfit.models.rows import PackedSequence
from snugfit.models.vision.tower import Features, as_embeddings


class ImageEncoder:
    """Runs a trunk's tower on one image at a time, so only the largest counts for memory.

    The features of the latest `kept_tokens` wait on the host for the step's other passes.
    """

    def __init__(self, backbone: Backbone, kept_tokens: int, device: torch.device) -> None:
        assert backbone.tower is not None
        self.tower = backbone.tower
        self._context, self._device, self._room = backbone.context, device, kept_tokens
        self._kept: OrderedDict[Image, Features] = OrderedDict()

    @contextmanager
    def showing(self, backbone: Backbone, row: PackedSequence) -> Iterator[None]:
        """Within this, a pass of `backbone` over the row sees its images."""
        self._context.adapter = backbone.context.adapter
        places = np.concatenate([image.places for image in row.images])
        at = torch.from_numpy(places).to(self._device, non_blocking=True)
        if backbone.survey is None:
            embedding = backbone.stock.get_input_embeddings()
            with as_embeddings(embedding, backbone.blocks, at, self._encode_all(row)):
                yield
            return
        with self.tower.in_whole_model(backbone.stock, at, self._encode_all(row)) as whole:
            backbone.whole_models.append(whole)
            try:
                yield
            finally:
                backbone.whole_models.clear()

    def _encode_all(self, row: PackedSequence) -> list[Features]:
        images = [placed.image for placed in row.images]
        features = {image: self._encode(image) for image in dict.fromkeys(images)}
        return [features[image] for image in images]

    def _encode(self, image: Image) -> Features:
        if image in self._kept:
            self._kept.move_to_end(image)
            return _moved(self._kept[image], self._device)
        features = self.tower.encode(image.inputs(), self._device)
        if self._room or self._kept:
            self._kept[image] = _moved(features, torch.device("cpu"))
            self._room -= image.tokens
            while self._room < 0:
                self._room += self._kept.popitem(last=False)[0].tokens
        return features


def _moved(features: Features, device: torch.device) -> Features:
    """Copies to the host and back are on one stream, so neither waits for the other."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), features)

"""A response that forks is trained as stock transformers would train each of its sequences."""

import random

import pytest
import torch
from pytest import approx

from snugfit.data.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.engine.packs import pack_batch


def random_tree(rng):
    ids, trained, forks, length = [], [], [], 0
    for branch in range(rng.randint(1, 4)):
        kept, size = rng.randint(0, length), rng.randint(1, 9)
        forks += [(len(ids), kept)] if branch else []
        ids += rng.choices(range(5, 50), k=size)
        trained += [*(rng.random() < 0.5 for _ in range(size - 1)), True]
        length = kept + size
    return Response(ids, trained, tuple(forks))

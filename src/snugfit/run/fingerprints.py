"""Telling whether the weights that a run builds on, and does not store, are still the same."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.models.weights import weight_paths
from snugfit.run.casting import Casting

# Reading a large model whole would take minutes, and training changes nearly all of its bytes.
_SAMPLES = 256
_SAMPLE_BYTES = 4096


def frozen_fingerprints(casting: Casting) -> dict[str, str]:
    """By role. A role that trains all its weights has none, since a checkpoint holds them."""
    fingerprints = {}
    for role in casting.job.roles:
        source = casting.sources[role.name]
        if source.random_seed is None and not casting.job.trains_base(role):
            files = weight_paths(source.model.base)
            if not role.trained and role.name in casting.adapters:
                files += casting.adapters[role.name].files()[:1]
            fingerprints[role.name] = _sampled_digest(files)
    return fingerprints


def check_frozen_weights(casting: Casting, state: Mapping[str, Any]) -> None:
    """`state` is a checkpoint's."""
    for role, now in frozen_fingerprints(casting).items():
        if state.get("frozen", {}).get(role, now) != now:
            raise InputError(
                f"The weights of {casting.sources[role].model.name}, the {role} of this run, have "
                "changed since its checkpoint was saved. Restore them, or start another run."
            )


def _sampled_digest(files: list[Path]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()

"""What the tests' worker processes import once, before they are forked."""

from snugfit.startup import importing_torch

with importing_torch():
    import torch._dynamo
    import torch.distributed.checkpoint  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401

    import snugfit.api
    import snugfit.cli.main  # noqa: F401

    import support.jobs  # noqa: F401

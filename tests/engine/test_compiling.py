"""Compiled modules serve every number of tokens."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from snugfit.engine import levers
from snugfit.models.backbone import Backbone
from snugfit.models.compiling import compiled, varying

from support.moe import MOE_FAMILIES
from support.tiny import tiny_config


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_a_mixture_with_chunked_experts_compiles_once_for_all_lengths(family, monkeypatch):
    counter, stock_compile = CompileCounter(), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, dynamic, **_: stock_compile(f, dynamic=dynamic, backend=counter)
    )
    backbone = Backbone(tiny_config(family, **MOE_FAMILIES[family]), torch.float32)
    levers.chunk_mlps(backbone, 2, compile=False)
    mlp = backbone.blocks[-1].mlp.to_empty(device="cpu")
    for weight in mlp.state_dict().values():
        weight.normal_()
    forward, graphs = compiled.__wrapped__(type(mlp).forward), []
    with torch.no_grad():
        for tokens in (12, 20, 30):
            hidden = torch.randn(1, tokens, backbone.head_width)
            torch.testing.assert_close(forward(mlp, varying(hidden, 1)), mlp(hidden))
            graphs.append(counter.frame_count)
    assert graphs[0] == graphs[-1] > 0

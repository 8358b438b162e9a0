"""A block's quantised layers while decoding: one launch for each group, in one graph."""

import pytest
import torch

from snugfit.kernels import KernelPlan
from snugfit.kernels.formats import weight_format
from snugfit.models.compiling import varying
from snugfit.models.linear import ForwardContext, FusedLinearGroup, LoRALinear

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def siblings(*formats):
    """Layers with a bias and an adapter, and the matrices that they stand for."""
    torch.manual_seed(0)
    kernels = KernelPlan(triton=True, fused_linears=True, fused_decode=True)
    context, layers, merged = ForwardContext(kernels, "policy", decoding=True), [], []
    for name, width in zip(formats, (24, 8), strict=True):
        weight, bias, lora_A, lora_B = (
            torch.randn(shape, device=DEVICE) for shape in ((width, 32), width, (3, 32), (width, 3))
        )
        layer = LoRALinear(weight, torch.nn.Parameter(bias), context)
        layer.store_as(weight_format(name))
        for tensor, part in zip(layer.stored(), layer.format.pack(weight, 32), strict=True):
            tensor.data = part
        layer.add_adapter("policy", lora_A, lora_B, 0.5)
        layers.append(layer)
        merged.append(layer.format.unpack(layer.stored(), torch.float32) + 0.5 * lora_B @ lora_A)
    FusedLinearGroup(layers)
    return layers, merged


@pytest.mark.parametrize(
    ("formats", "operators"),
    [(("nf4", "nf4"), ["direct_matmuls"]), (("nf4", None), ["quantised_matmul"])],
    ids=["one format", "one left unquantised"],
)
@torch.no_grad()
def test_siblings_compile_once_for_any_number_of_rows(formats, operators):
    (layers, merged), called = siblings(*formats), []

    def backend(graph, inputs):
        names = (str(node.target).split(".") for node in graph.graph.nodes)
        called.append([name[1] for name in names if name[0] == "snugfit"])
        return graph

    run = torch.compile(lambda x: [layer(x) for layer in layers], backend=backend, fullgraph=True)
    for rows in (3, 70):
        inputs = varying(torch.randn(1, rows, 32, device=DEVICE), 1)
        for outputs, layer, matrix in zip(run(inputs), layers, merged, strict=True):
            torch.testing.assert_close(outputs, inputs @ matrix.T + layer.bias, atol=1e-4, rtol=0)
    assert called == [operators]

import sys
from types import SimpleNamespace

from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback

from snugfit.models.stock_kernels import in_plain_torch


def test_stock_takes_an_installed_kernel_except_while_it_is_kept_to_plain_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "gpu_only", SimpleNamespace(scan=lambda: "kernel"))
    scan = use_kernel_func_from_hub_with_fallback("scan", "gpu_only")(lambda: "plain")
    with in_plain_torch():
        assert scan() == "plain"
    assert scan() == "kernel"

"""Stock transformers backbones, with our attention, heads and adapters."""

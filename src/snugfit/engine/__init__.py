"""Executing a plan: packing, passes over a model, the optimizer."""

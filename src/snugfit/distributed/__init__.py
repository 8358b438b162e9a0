"""Ranks, their collectives and FSDP2 shards."""

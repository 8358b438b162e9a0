"""Tiny models, data and jobs that the tests share."""

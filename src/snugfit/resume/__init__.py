"""Checking that a stored run can go on, and bringing an older one up to date."""

"""Devices, and where workers run."""

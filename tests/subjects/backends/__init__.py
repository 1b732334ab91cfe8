"""Backends with several stores, their setups, and peers."""

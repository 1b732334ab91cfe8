"""Utilities that are independent of stores and contracts."""

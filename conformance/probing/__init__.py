"""Discovering a store's kind and capabilities, and whether its data is safe to modify."""

"""Deciding whether a model allows a history of calls."""

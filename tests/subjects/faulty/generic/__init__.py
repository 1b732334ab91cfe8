"""Faults that apply to several store kinds."""

"""Correct stores and components, written independently of the reference and the baselines."""

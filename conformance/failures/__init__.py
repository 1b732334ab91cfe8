"""Shrinking, clause attribution, rendering and replay files for counterexamples."""

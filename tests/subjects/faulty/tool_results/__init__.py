"""Faulty tool-result stores."""

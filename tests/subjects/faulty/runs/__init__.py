"""Faulty run stores."""

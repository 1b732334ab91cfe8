"""Faulty workflow engines, and stores that break a correct engine."""

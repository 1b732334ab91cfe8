"""Faulty implementations of `with_retry`."""

"""Faulty repair loops, and stores that break a correct loop."""

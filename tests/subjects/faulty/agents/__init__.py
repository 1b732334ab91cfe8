"""Faulty agent stores."""

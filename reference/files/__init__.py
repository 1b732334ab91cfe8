"""Stores that keep each row in a JSON file of its own."""

"""Presenting the results: in the terminal, and as JSON, Markdown or HTML."""

"""Threads, the event loop, clocks, timeouts and the call tracer."""

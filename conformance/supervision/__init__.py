"""Pausing, failing and killing a child process at its system calls, with seccomp on Linux."""

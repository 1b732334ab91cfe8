"""The named stateful machines, which drive a store or the reference runtime over it."""

"""What must hold of a store, and the engine that checks it."""

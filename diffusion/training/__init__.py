"""The Optax training loop, its losses and its checkpoints."""

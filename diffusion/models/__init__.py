"""Networks, exact models, and the checkpoint formats that they load from."""

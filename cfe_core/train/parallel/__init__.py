"""Training on several ranks, started by `torchrun`."""

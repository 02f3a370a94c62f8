"""The output layer fused with cross entropy."""

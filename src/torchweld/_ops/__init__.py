"""One folder per kernel family: `api` is what users call, `kernels` is Triton, `reference` is plain torch."""

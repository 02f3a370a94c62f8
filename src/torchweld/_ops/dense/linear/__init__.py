"""Matrix products by cuBLAS, with the work around them fused."""

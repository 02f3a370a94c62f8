"""LayerNorm and RMSNorm, alone or after bias, dropout and a residual."""

"""Layer, RMS, batch and group norms."""

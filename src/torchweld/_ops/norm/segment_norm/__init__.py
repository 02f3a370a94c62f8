"""Layer norm over equal segments of the first or the last dimension."""

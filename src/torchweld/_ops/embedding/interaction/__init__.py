"""The dot interaction of recommendation models."""

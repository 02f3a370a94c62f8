"""The ops of recommendation models."""

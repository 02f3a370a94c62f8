"""Cross entropy over classes that are split across ranks."""

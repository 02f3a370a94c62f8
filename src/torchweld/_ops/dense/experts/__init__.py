"""Mixture-of-experts layers: products over groups of rows, and the routing around them."""

"""What `torchweld train` runs."""

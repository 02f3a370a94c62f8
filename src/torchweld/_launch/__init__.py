"""What `torchweld launch` does: choose hosts, and run a job on them."""

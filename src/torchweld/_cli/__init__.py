"""The `torchweld` command."""

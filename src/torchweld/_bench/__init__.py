"""What `torchweld bench` runs, and the accuracy check that it shares with the tests."""

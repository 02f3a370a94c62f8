"""What `torchweld bench` runs, and the case records that it shares with the tests."""

"""What every op stands on: backend choice, op registration, the launch seam and random numbers."""

"""The profiler: where a training step spends its time, and what would shorten it."""

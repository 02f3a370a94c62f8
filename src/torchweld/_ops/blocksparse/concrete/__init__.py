"""The hard concrete gate, which learns to be exactly zero or one."""

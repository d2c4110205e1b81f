"""Benchmarks toprank against other leaderboard designs, with the same workloads in the same run."""

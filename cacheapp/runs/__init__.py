"""Runs: a program's draws, the record that it leaves, and why its calls missed."""

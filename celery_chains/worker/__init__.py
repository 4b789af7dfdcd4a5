"""The worker's side: let one delivery of each attempt run, and tell the store how it ended."""

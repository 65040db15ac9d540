"""Running a function once, to learn what it reads, writes and returns."""

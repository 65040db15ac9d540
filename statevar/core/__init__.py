"""Variables, the frames that hold their traced values, and their containers."""

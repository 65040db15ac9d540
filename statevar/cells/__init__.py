"""Where values are kept, and which of them the running code may read and write."""

"""Where the bytes go, and how a write there is made all or nothing."""

"""From a traced model to a graph of which layer feeds which."""

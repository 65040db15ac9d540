"""What the bytes mean: statevar's checkpoints, and the files of other tools."""

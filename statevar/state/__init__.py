"""What users hold: variables, views, containers, stacks and modules."""

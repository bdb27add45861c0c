"""Episodes of one turn or many. Environment processes import this package, so it imports nothing heavy."""

"""Opens a model in whichever format its owner saved it."""

"""From a saved model to something that answers requests: load, trace, analyse, cut."""

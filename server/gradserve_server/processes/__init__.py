"""Child processes, and objects that live in them. Nothing here knows of models."""

"""The flags of each command, apart from the command so that `--help` loads none of its libraries.

Each module has the command's one-line `HELP`, and an `add_flags` that fills in its parser.
"""

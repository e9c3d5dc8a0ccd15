"""What the commands are built from, beside the server."""

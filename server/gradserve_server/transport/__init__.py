"""The only code that knows a protocol."""

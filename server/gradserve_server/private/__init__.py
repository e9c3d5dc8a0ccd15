"""The private APIs of other libraries, one module for each. Check these first on an upgrade."""

"""What runs once for each load, and everything that touches a user's file or code."""

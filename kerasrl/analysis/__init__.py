"""What logs say about a policy."""

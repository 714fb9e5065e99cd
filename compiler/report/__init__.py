"""What a compile tells its user."""

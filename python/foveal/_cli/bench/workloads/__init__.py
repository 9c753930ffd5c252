"""What the cases compute."""

"""What a row's columns mean."""

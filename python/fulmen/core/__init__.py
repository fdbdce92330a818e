"""The lower levels of printed traces."""

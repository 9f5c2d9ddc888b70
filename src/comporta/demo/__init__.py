"""Two real contracts, each with a small sample API."""

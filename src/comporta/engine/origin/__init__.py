"""Step 1: where a request comes from, and that origin's limit."""

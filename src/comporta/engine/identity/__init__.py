"""Step 2: who is calling, and what their account entitles them to."""

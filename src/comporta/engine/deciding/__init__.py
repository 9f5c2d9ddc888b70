"""Steps 3 and 4: a route's plan, its meters, the decision and what that reserves."""

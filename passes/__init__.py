"""Passes that rewrite the float graph or fill in the plan. Internal."""

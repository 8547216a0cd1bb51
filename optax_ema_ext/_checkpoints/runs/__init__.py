"""A run as a list of points, the fit of a target to them, and the plan for that fit."""

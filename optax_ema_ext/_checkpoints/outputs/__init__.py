"""Takes the result of a plan: into a user's tree, or to a published checkpoint."""

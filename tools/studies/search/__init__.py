"""The search for the best chip under limits."""

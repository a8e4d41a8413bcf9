"""The GPU benchmark: compile in parallel, then time one case at a time."""

"""The VAE engine: families describe layers, the planner fits them to a budget, the runner runs them."""

"""What survives a failure: latents, the waiting queue, and the name of the node that was running."""

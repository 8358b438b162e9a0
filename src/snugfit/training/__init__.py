"""The training loop, with the plan that it obeys and the dry run that proves it."""

"""Images in prompts: their files, and the tokens and tensors that a model takes for them."""

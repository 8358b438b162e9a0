"""Episodes: conversations in which tools, an environment or a function answer the model."""

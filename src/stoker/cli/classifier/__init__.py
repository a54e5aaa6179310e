"""The commands that train an image classifier and use it."""

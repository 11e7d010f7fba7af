"""What a perturbation is, and how it changes an image."""

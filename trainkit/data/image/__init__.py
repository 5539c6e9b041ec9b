"""Images: reading them at one size, augmenting them, and encoding them."""

"""Networks and text generation. They know nothing of how they are trained or stored."""

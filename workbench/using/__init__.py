"""Using a model without training it. Everything here has its own random stream and its own state."""

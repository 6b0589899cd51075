"""Who owns which part of a model's weights and gradients, and how the parts move between ranks."""

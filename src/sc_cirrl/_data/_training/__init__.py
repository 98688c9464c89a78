"""From a problem to training arrays. Every choice here is made on the training cells alone."""

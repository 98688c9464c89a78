"""What every layer may use: groups, linear algebra, the training loop, messages and files."""

"""The fold: recognize norms, carry them across operators, absorb them in linear layers."""

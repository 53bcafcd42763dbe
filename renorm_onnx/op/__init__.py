"""The ai.renorm operators: definition, NumPy reference and function bodies."""

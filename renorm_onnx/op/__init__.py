"""What runs the ai.renorm operators: function bodies, a NumPy reference and a graph builder."""

"""PyTorch modules as export and verification both see them. These files import torch."""

"""`torch.ops.blockgemm`, and the mapped and remote routes by which its calls reach a weight."""

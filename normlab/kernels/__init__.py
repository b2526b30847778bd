"""The fast engines, the vector kernels under them, and their check against autograd."""

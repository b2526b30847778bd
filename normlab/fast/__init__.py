"""What both fast engines stand on: vector kernels, and the check against autograd."""

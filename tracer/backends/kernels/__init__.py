"""Other ways to compute what torch's functions compute, out of torch's own kernels. None keeps anything of a weight."""

"""The network and what it runs on: loading, kernels, planning and hardware."""

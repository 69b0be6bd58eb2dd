"""What PyTorch's attention kernels need to know of a mask."""

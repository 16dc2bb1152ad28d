"""The image program's GPU back end: workers pack JPEGs with their programs, and kernels decode and run them."""

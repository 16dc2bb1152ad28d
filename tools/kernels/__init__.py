"""Runs the GPU's kernels with no GPU: on the CPU, on real threads under sanitizers, and in a fuzzer."""

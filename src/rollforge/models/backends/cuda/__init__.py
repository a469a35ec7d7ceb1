"""The backend for NVIDIA GPUs: Triton kernels, bfloat16 weights and CUDA graphs."""

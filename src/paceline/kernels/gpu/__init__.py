"""The Triton versions of the kernels. Offsets are 64-bit, and all arithmetic is in fp32."""

"""int8 matmul and convolution, shared by the integer operators and QDQ fusion. It registers no operator."""

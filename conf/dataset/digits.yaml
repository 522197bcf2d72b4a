name: digits
image_size: 32  # upscaled from 8×8, which is too small for LeNet-5's kernels
default_hierarchy:  # H-CapsNet's groups for MNIST
  shape:
    0_or_6: [0, 6]
    2_or_8: [2, 8]
    1_or_7: [1, 7]
    4_or_9: [4, 9]
    3_or_5: [3, 5]

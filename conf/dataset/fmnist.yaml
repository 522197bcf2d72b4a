name: fmnist
default_hierarchy:  # H-CapsNet's groups
  department:
    clothes: [T-shirt/top, Trouser, Pullover, Dress, Coat, Shirt]
    goods: [Sandal, Sneaker, Bag, Ankle boot]
  family:
    tops: [T-shirt/top, Pullover, Shirt]
    bottoms: [Trouser]
    dresses: [Dress]
    outerwear: [Coat]
    accessories: [Bag]
    shoes: [Sandal, Sneaker, Ankle boot]

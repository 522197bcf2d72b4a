name: cifar10
default_hierarchy:  # B-CNN's groups
  kingdom:
    transport: [airplane, automobile, ship, truck]
    animal: [bird, cat, deer, dog, frog, horse]
  family:
    sky: [airplane]
    water: [ship]
    road: [automobile, truck]
    bird: [bird]
    amphibian: [frog]
    pet: [cat, dog]
    hoofed: [deer, horse]

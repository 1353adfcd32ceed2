"""The predator-prey grid world of the Weighted QMIX paper, in which a catch needs two predators."""

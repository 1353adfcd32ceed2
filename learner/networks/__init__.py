"""Agent networks, mixers and their layers, as reference implementations in torch."""

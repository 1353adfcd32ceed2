"""Records an episode's scenes and renders them as a GIF."""

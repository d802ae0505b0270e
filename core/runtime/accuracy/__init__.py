"""How near a build is to the float model."""

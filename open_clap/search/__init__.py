"""Search a folder or a library of sounds, and find the copies among recordings."""

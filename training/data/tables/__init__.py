"""Tables: their file formats, their columns, and the audio that their rows point to."""

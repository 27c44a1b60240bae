"""What changes a clip in training: effects, mixed scenes, events and dropped tokens."""
